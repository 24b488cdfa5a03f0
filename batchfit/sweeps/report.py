"""What a pre-flight check found, and its JSON form."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from batchfit.errors import InputError
from batchfit.records import Plan, TextEnum
from batchfit.result import plan_from_dict, plan_to_dict, read_versioned_json

SCHEMA = 1


class Verdict(TextEnum):
    FITS = "fits"
    NEEDS_PLAN = "needs_plan"
    DOES_NOT_FIT = "does_not_fit"
    INVALID = "invalid"


@dataclass(frozen=True)
class Checked:
    """One configuration."""

    config: dict[str, Any]
    verdict: Verdict
    batch_size: int | None = None  # as written
    plan: Plan | None = None
    role: str = ""  # why it was chosen: "grid", "corner", "neighbour", "screen" or "sample"
    device: str = ""
    peak_bytes: int | None = None  # measured, under its plan
    budget_bytes: int | None = None
    memory_lines: list[list[float]] = field(default_factory=list)  # [fixed bytes, bytes per sample] for each phase
    message: str = ""
    warnings: list[str] = field(default_factory=list)

    def bytes_at(self, size: float) -> float | None:
        """The estimated peak at a per-device size."""
        if self.verdict is Verdict.DOES_NOT_FIT:
            return math.inf
        return max((fixed + size * per_sample for fixed, per_sample in self.memory_lines), default=None)


@dataclass(frozen=True)
class Effect:
    """How a parameter moves memory."""

    parameter: str
    direction: str  # "up" or "down" as it grows, "varies", "none", or "unknown" if it was not isolated
    heaviest_value: Any = None


@dataclass(frozen=True)
class Preflight:
    """What ``preflight`` found. ``print(report)`` gives the table."""

    verdict: Verdict | None  # None while incomplete
    safe_micro_batch_size: int | None
    configs: list[Checked]
    failing_share: float | None = None  # of the valid configurations, as written
    failing_share_range: list[float] | None = None  # 90% confidence
    effects: list[Effect] = field(default_factory=list)
    batch_key: str | None = None
    space_size: int | None = None  # None if it is continuous
    complete: bool = True
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""  # of the space, the factory and the options, for resuming

    def __str__(self) -> str:
        from batchfit.sweeps.table import describe_preflight

        return describe_preflight(self)

    def to_html(self) -> str:
        from batchfit.sweeps.page import render_page

        return render_page(self)

    def to_json(self) -> str:
        own = {f.name: getattr(self, f.name) for f in fields(self)}
        configs = [{**vars(entry), "plan": entry.plan and plan_to_dict(entry.plan)} for entry in self.configs]
        document = {"schema": SCHEMA, **own, "configs": configs, "effects": list(map(asdict, self.effects))}
        return json.dumps(jsonable(document), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Preflight:
        stored = read_versioned_json(text, "pre-flight report", SCHEMA)
        try:
            stored["verdict"] = stored["verdict"] and Verdict(stored["verdict"])
            stored["effects"] = [Effect(**effect) for effect in stored["effects"]]
            stored["configs"] = [
                Checked(
                    **entry
                    | {"verdict": Verdict(entry["verdict"]), "plan": entry["plan"] and plan_from_dict(entry["plan"])}
                )
                for entry in stored["configs"]
            ]
            return cls(**stored)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"This is not a whole pre-flight report ({type(error).__name__}: {error}).") from None


def jsonable(value: Any) -> Any:
    """Spaces built in Python may hold any object; those appear as text."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)


def config_key(config: Mapping[str, Any]) -> str:
    return json.dumps(jsonable(config), sort_keys=True)


def value_of(config: Mapping[str, Any], name: str) -> Any:
    """The value under a parameter's dotted name, whether it is stored flat or nested."""
    if name in config:
        return config[name]
    head = next(key for key in config if name.startswith(f"{key}.") and isinstance(config[key], Mapping))
    return value_of(config[head], name[len(head) + 1 :])

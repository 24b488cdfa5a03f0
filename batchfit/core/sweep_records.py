"""What a pre-flight check measures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchfit.core.records import Plan, Protection, TextEnum


class Verdict(TextEnum):
    FITS = "fits"
    NEEDS_PLAN = "needs_plan"
    DOES_NOT_FIT = "does_not_fit"
    INVALID = "invalid"  # the factory refused it
    FAILED = "failed"  # a crash or an error, so nothing is known of its memory


@dataclass(frozen=True)
class Checked:
    """One configuration."""

    config: dict[str, Any]
    verdict: Verdict
    batch_size: int | None = field(default=None, metadata={"as_written": True})  # which may be why it failed
    plan: Plan | None = None
    role: str = ""  # why it was chosen: "grid", "corner", "neighbour", "screen", "step" or "sample"
    device: str = ""
    peak_bytes: int | None = None  # measured, under its plan
    budget_bytes: int | None = None
    memory_lines: list[list[float]] = field(default_factory=list)  # [fixed bytes, bytes per sample] for each phase
    message: str = ""
    warnings: list[str] = field(default_factory=list)
    held_back_writes: list[str] = field(default_factory=list)
    protection: Protection | None = None

    @property
    def is_measured(self) -> bool:
        return self.verdict not in (Verdict.INVALID, Verdict.FAILED)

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
    heaviest_value: object = None


@dataclass(frozen=True)
class SafeSizeCoverage:
    """How much of the space the safe size was checked against."""

    parameters: list[str]  # those with countable values that may move memory, the batch size apart
    combinations: int  # of their values
    measured: int  # of those combinations
    refused: int  # of them, by the factory
    validated: int  # configurations that ran at the safe size itself
    continuous: list[str]  # other parameters that may move memory


def value_of(config: Mapping[str, Any], name: str) -> Any:
    """The value under a parameter's dotted name, whether it is stored flat or nested."""
    if name in config:
        return config[name]
    head = next(key for key in config if name.startswith(f"{key}.") and isinstance(config[key], Mapping))
    return value_of(config[head], name[len(head) + 1 :])


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)

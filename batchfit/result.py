"""The answer of a search, and its JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from batchfit.errors import InputError
from batchfit.records import Limit, MemoryUse, Outcome, Plan, Trial

SCHEMA = 1


@dataclass(frozen=True)
class Result:
    """What ``find_batch_size`` found. Sizes are per device; ``print(result)`` gives the report."""

    batch_size: int
    max_batch_size: int
    limited_by: Limit
    validated: bool
    plan: Plan
    trials: list[Trial] = field(repr=False)
    warnings: list[str]
    assumptions: list[str] = field(default_factory=list, repr=False)
    device: str = ""
    peak_bytes: int | None = None
    budget_bytes: int | None = None
    memory: MemoryUse = field(default_factory=MemoryUse, repr=False)

    def __str__(self) -> str:
        from batchfit.report.text import describe_result

        return describe_result(self)

    def to_json(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self), "plan": plan_to_dict(self.plan)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Result:
        fields = read_versioned_json(text, "result", SCHEMA)
        try:
            fields["limited_by"] = Limit(fields["limited_by"])
            fields["plan"] = plan_from_dict(fields["plan"])
            fields["memory"] = MemoryUse(**fields["memory"])
            fields["trials"] = [_trial_from_dict(trial) for trial in fields["trials"]]
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"This is not a whole batchfit result ({type(error).__name__}: {error}).") from None


def read_versioned_json(text: str | bytes, kind: str, schema: int) -> dict[str, Any]:
    """The fields of a stored document, without its ``schema``."""
    try:
        fields = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A batchfit {kind} must be JSON text: {error}.") from None
    if not isinstance(fields, dict) or "schema" not in fields:
        raise InputError(f'This JSON has no "schema", so it is not a batchfit {kind}.')
    if (found := fields.pop("schema")) != schema:
        raise InputError(f"This {kind} has schema {found!r}, and this batchfit reads {schema}. Upgrade batchfit.")
    return fields


def plan_to_dict(plan: Plan) -> dict[str, int]:
    return {**asdict(plan), "effective_batch_size": plan.effective_batch_size}


def plan_from_dict(fields: dict[str, int]) -> Plan:
    return Plan(fields["micro_batch_size"], fields["accumulation_steps"], fields["world_size"])


def _trial_from_dict(fields: dict[str, Any]) -> Trial:
    typed: dict[str, Any] = {"outcome": Outcome(fields["outcome"]), "rank_peak_bytes": tuple(fields["rank_peak_bytes"])}
    return Trial(**fields | typed)

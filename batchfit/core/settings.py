"""The options of a search, checked once, before any process starts."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from batchfit.core.errors import InputError
from batchfit.core.units import parse_bytes

Paths = str | os.PathLike | Sequence[str | os.PathLike]
MODES = ("auto", "power", "binsearch")
OBJECTIVES = ("largest", "throughput")
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed", "bf16-true", "16-true", "64-true")
_NAME = re.compile(r"(\w[\w.+-]*|\[[\da-f:]+\])(:\d+)?")
_SHORT_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}

# The first step allocates the optimizer's state; two more must run beside it.
MIN_STEPS = 3
AUTOMATIC_SCAN_SECONDS = 300.0  # for each dataset, unless the real run is known to be long


@dataclass(frozen=True)
class Settings:
    memory_limit: int | str | None = None
    mode: str = "auto"
    margin: float = 0.05
    target_batch_size: int | None = None
    world_size: int = 1
    min_size: int = 1
    max_size: int | None = None
    multiple_of: int = 1
    steps: int = MIN_STEPS
    max_trials: int | None = None
    timeout: float | None = None
    isolation: str = "auto"
    progress: bool = True
    validation_steps: int | None = None
    scan_seconds: float | None = None
    allow_writes: Paths | None = None
    objective: str = "largest"
    accumulation_steps: int = 1  # what the run accumulates when there is no target

    def __post_init__(self) -> None:
        checked: dict[str, int] = {}
        for name in ("world_size", "min_size", "multiple_of", "steps", "accumulation_steps"):
            checked[name] = positive_int(getattr(self, name), name)
        for name in ("target_batch_size", "max_size", "max_trials", "validation_steps"):
            if getattr(self, name) is not None:
                checked[name] = positive_int(getattr(self, name), name)
        checked["steps"] = max(checked["steps"], MIN_STEPS)
        if self.memory_limit is not None:
            checked["memory_limit"] = parse_bytes(self.memory_limit, "memory_limit")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        allowed_paths(self.allow_writes)
        one_of(self.mode, MODES, "mode")
        one_of(self.objective, OBJECTIVES, "objective")
        one_of(self.isolation, ("auto", "process", "none"), "isolation")
        if not _is_number(self.margin) or not 0 <= self.margin < 1:
            raise InputError(f"margin must be a share of memory from 0 to below 1, such as 0.05, not {self.margin!r}.")
        if self.timeout is not None:
            check_seconds(self.timeout, "timeout")
        if self.scan_seconds is not None:
            check_seconds(self.scan_seconds, "scan_seconds")
        if self.max_size is not None and self.max_size < self.smallest_size:
            raise InputError(
                f"No size is left by min_size={self.min_size}, max_size={self.max_size} "
                f"and multiple_of={self.multiple_of}."
            )

    @property
    def limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else int(self.memory_limit)

    @property
    def trial_limit(self) -> float:
        return self.max_trials or math.inf

    @property
    def smallest_size(self) -> int:
        return math.ceil(self.min_size / self.multiple_of) * self.multiple_of


def allowed_writes(given: Paths | None) -> list[str]:
    """Paths are made absolute. An entry that could as well be a host or a program is kept as one too."""
    several = [given] if isinstance(given, (str, os.PathLike)) else () if given is None else given
    is_list = isinstance(several, (list, tuple, set))
    if not is_list or not all(isinstance(path, (str, os.PathLike)) and os.fspath(path) for path in several):
        raise InputError(f"allow_writes must be a list of paths or hosts, not {given!r}.")
    found = []
    for entry in map(os.fsdecode, several):
        found.append(entry if "://" in entry else os.path.abspath(os.path.expanduser(entry)))
        if _NAME.fullmatch(entry):
            found.append(f"name://{entry}")
    return found


def allowed_paths(given: Paths | None) -> list[str]:
    return [entry for entry in allowed_writes(given) if "://" not in entry]


def allowed_names(given: Paths | None) -> list[str]:
    """Of programs, and of hosts, with a port if one was given."""
    addresses = (entry.partition("://")[2] for entry in allowed_writes(given) if "://" in entry)
    return [re.sub(r".*@|[][]", "", address.partition("/")[0]).lower() for address in addresses]


def positive_int(value: object, argument: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"{argument} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def one_of(value: object, choices: Sequence[str], argument: str) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}")


def parse_precision(value: object) -> str:
    if value is None:
        return "32-true"
    return one_of(_SHORT_PRECISIONS.get(str(value), value), PRECISIONS, "precision")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_seconds(value: float, argument: str) -> None:
    if not _is_number(value) or not value > 0:
        raise InputError(f"{argument} must be a positive number of seconds, not {value!r}.")


def taken_by(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the arguments that are fields of the dataclass."""
    return {one.name: arguments[one.name] for one in fields(kind) if one.name in arguments}

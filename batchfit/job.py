"""What a runner is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from batchfit.failures import Failure
from batchfit.records import MemoryUse, Trial


@dataclass(frozen=True)
class Job:
    size: int
    accumulation_steps: int
    steps: int
    margin: float
    validation: bool
    forecast_up_to: int | None = None  # asks for the largest size, up to this, that should pass validation


@dataclass(frozen=True)
class DataFacts:
    """What the search needs to know about the data."""

    length: int | None = None  # samples for each rank
    keeps_last_batch: bool = False
    warnings: tuple[str, ...] = ()
    heaviest_sample: str = ""


@dataclass(frozen=True)
class Report:
    trial: Trial
    failure: Failure | None = None
    memory: MemoryUse | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    memory_taken: str | None = None
    has_batch_norm: bool = False
    needs_two_samples: bool = False
    reusable: bool = True  # whether the process may run another trial


class Runner(Protocol):
    """Turns a size into a trial record: in this process, in a worker or on several ranks."""

    device_name: str
    isolated: bool
    warnings: list[str]

    def survey(self) -> DataFacts: ...

    def run(self, job: Job) -> Report: ...

"""The workload interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from batchfit.job import DataFacts, Job
from batchfit.meter import Meter
from batchfit.replay.stage import Stage
from batchfit.settings import Settings
from batchfit.workloads.scan import Scan


@dataclass(frozen=True)
class Survey:
    """What one look at the data found. It is made once, and serves every trial in every worker."""

    facts: DataFacts
    scans: dict[str, list[Scan]]  # by stage, one for each loader
    training: Stage
    validation: Stage


class Workload(ABC):
    """Trials may change a workload freely: each gets its own copy, or the original is restored afterwards."""

    @abstractmethod
    def survey(self, settings: Settings, device: torch.device) -> Survey: ...

    @abstractmethod
    def run(self, job: Job, survey: Survey, meter: Meter) -> None:
        """Run steps for as long as the meter wants them, then validation."""

    def owned(self) -> list[Any]:
        """The caller's objects that trials change: modules, optimizers, loaders and the like."""
        return list(vars(self).values())

"""What a trial runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch

from batchfit.core.requests import TrialRequest
from batchfit.core.settings import Settings
from batchfit.data.profile import DataProfile
from batchfit.trial.schedule import Schedule


@dataclass
class Notes:
    """The workload's own choices, which no watching would show."""

    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    remedy: str = ""  # for the error, should the trial fail
    lean_loop: bool = False  # batchfit's loop stands in for the user's
    inferred_step: bool = False


@dataclass(frozen=True)
class TrialContext:
    request: TrialRequest
    device: torch.device
    world_size: int
    profile: DataProfile
    schedule: Schedule
    notes: Notes


class Workload(ABC):
    """Something that runs at a size. Each trial gets its own copy, or the original is restored afterwards."""

    @abstractmethod
    def profile(self, settings: Settings, device: torch.device) -> DataProfile: ...

    @abstractmethod
    def run(self, trial: TrialContext) -> None:
        """Run on the batches of the trial's schedule, until there are no more."""

    def owned(self) -> list[object]:
        """The caller's objects that trials change: modules, optimizers, loaders and the like."""
        return list(vars(self).values())


class StopTrainer(Exception):
    """Ends a trainer's run early, before the hooks in which people save and report."""

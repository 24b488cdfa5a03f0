"""What a trial runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from batchfit.core.mixture import Mixture
from batchfit.core.requests import TrialRequest
from batchfit.core.settings import Settings
from batchfit.data.profile import DataProfile
from batchfit.devices.kinds import kind_of
from batchfit.recording.recording import Notes
from batchfit.trial.schedule import Schedule

UNKNOWN_EPOCHS = 12  # followed of a run whose length is unknown


@dataclass(frozen=True)
class TrialContext:
    request: TrialRequest
    device: torch.device
    world_size: int
    profile: DataProfile
    schedule: Schedule
    notes: Notes

    @property
    def is_on_host(self) -> bool:
        return kind_of(self.device).is_host


@dataclass(frozen=True)
class SampleRanges:
    """For a run that has a size for each range of lengths. Its one size is then the mixture's scale."""

    mixture: Mixture
    range_of_sample: list[int]


@dataclass(frozen=True)
class RealRun:
    size: int
    accumulation_steps: int
    device: torch.device
    least_steps: int  # for a workload that does not know its length; with none, it runs as few epochs as it can
    world_size: int = 1
    ranges: SampleRanges | None = None


class Workload(ABC):
    """Something that runs at a size. Each trial gets its own copy, or the original is restored afterwards."""

    may_be_followed = True

    @abstractmethod
    def profile(self, settings: Settings, device: torch.device) -> DataProfile: ...

    @abstractmethod
    def run(self, trial: TrialContext) -> None:
        """Run on the batches of the trial's schedule, until there are no more."""

    def run_whole(self, run: RealRun) -> None:
        """Run as the user would, on their own loaders, to the end. Without it, a run that changes is unseen."""
        raise NotImplementedError(f"{type(self).__name__} cannot run to its end")

    def user_code(self) -> list[object]:
        """The objects whose code runs in the steps and between them."""
        return []

    def data_code(self) -> list[object]:
        """Those whose code makes the batches."""
        return []

    def known_change(self) -> str:
        """A reason, beyond the user's own code, to think that the run changes as it goes."""
        return ""

    def has_known_end(self) -> bool:
        return True

    def real_steps(self, batches_in_epoch: int | None, accumulation_steps: int) -> int | None:
        return None

    def left_out(self) -> list[str]:
        """Sentences: what the real run has, and trials go without."""
        return []

    def owned(self) -> list[object]:
        """The caller's objects that trials change: modules, optimizers, loaders and the like."""
        return list(vars(self).values())


class StopTrainer(Exception):
    """Ends a trainer's run early, before the hooks in which people save and report."""

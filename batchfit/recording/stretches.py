"""The stretches of a timing."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from batchfit.core.requests import Stretch

LEAST_STRETCHES = 3  # that show any noise
# A "device alone" stretch waits for the device after each step, which shows how much of a step is the device's.
Purpose = Literal["first step", "warm-up", "measured", "device alone"]


class Lap(NamedTuple):
    purpose: Purpose
    steps: int
    stretch: Stretch
    has_compiled: bool = False  # on any rank


@dataclass
class Stretches:
    laps: list[Lap] = field(default_factory=list)
    loader_workers: int = 0
    queued_batches: int = 0

    def kept_for(self, purpose: Purpose) -> list[Lap]:
        return [lap for lap in self.laps if lap.purpose == purpose and not lap.has_compiled]

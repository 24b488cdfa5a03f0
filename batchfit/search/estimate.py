"""Memory as a function of the size: one line for each phase of a step, and the peak is their maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from batchfit.core.records import Trial


@dataclass(frozen=True)
class Estimate:
    anchor: Trial  # the largest trial that fitted; every line passes through it
    bytes_per_sample: dict[str, float]

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Estimate | None:
        """None until two sizes have been measured."""
        measured = sorted((t for t in trials if t.fits and t.phase_bytes), key=lambda trial: trial.batch_size)
        if not measured or measured[0].batch_size == measured[-1].batch_size:
            return None
        anchor = measured[-1]
        # Near neighbours would turn measuring noise into slope.
        other = next((t for t in reversed(measured) if t.batch_size <= 0.75 * anchor.batch_size), measured[0])
        slopes = {
            phase: max(0.0, (_unpiled(anchor, phase) - _unpiled(other, phase)) / (anchor.batch_size - other.batch_size))
            for phase in anchor.phase_bytes
            if phase in other.phase_bytes
        }
        return cls(anchor, slopes) if slopes else None

    def bytes_at(self, size: float) -> float:
        distance = size - self.anchor.batch_size
        return max(self.anchor.phase_bytes[phase] + slope * distance for phase, slope in self.bytes_per_sample.items())

    def size_for(self, limit_bytes: float) -> float:
        """Where the first phase that grows with the size reaches the limit; infinite if none grows."""
        size = self.anchor.batch_size
        room = math.inf
        for phase, slope in self.bytes_per_sample.items():
            left = limit_bytes - self.anchor.phase_bytes[phase]
            # No smaller size helps a flat phase that is over the limit, and its slope is only noise.
            if slope and (left > 0 or slope * size > -left):
                room = min(room, left / slope)
        return size + room


def _unpiled(trial: Trial, phase: str) -> int:
    return trial.phase_bytes[phase] - trial.piled_bytes.get(phase, 0)

"""What the recorder saw of one trial, and the trends in it."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchfit.core.coupling import Meetings
from batchfit.core.records import MemoryUse

STEPS_THAT_PROVE_A_TREND = 5


@dataclass(frozen=True)
class StepEnd:
    tensor_bytes: int
    batch_bytes: int
    peak_bytes: int
    retries: int
    compilations: int


@dataclass
class Recording:
    noise_bytes: int  # less growth in a step is no growth
    steps: list[StepEnd] = field(default_factory=list)
    samples: int = 0
    backward_passes: int = 0
    peak_bytes: int | None = None
    phase_bytes: dict[str, int] = field(default_factory=dict)
    memory: MemoryUse = field(default_factory=MemoryUse)
    output_bytes: int = 0
    has_batch_norm: bool = False
    needs_two_samples: bool = False
    meetings: Meetings = field(default_factory=dict)
    sample_seconds: list[float] = field(default_factory=list)  # for each ordinary step after the first

    def seconds_per_sample(self) -> float | None:
        return statistics.median(self.sample_seconds) if self.sample_seconds else None

    def add_queues(self, queued_bytes: int, unused_bytes: int) -> None:
        """On the CPU. They add to the memory that is really used, not to what the process has merely mapped."""
        if queued_bytes and self.peak_bytes:
            self.phase_bytes["full queues"] = self.peak_bytes - unused_bytes + queued_bytes
            self.peak_bytes = max(self.peak_bytes, self.phase_bytes["full queues"])

    def growing_steps(self) -> int:
        return _rising(self._levels(), self.noise_bytes)

    def growth_bytes(self) -> int | None:
        """How much more memory is alive after every step, if it keeps growing."""
        if (steps := self.growing_steps()) < STEPS_THAT_PROVE_A_TREND:
            return None
        return round(statistics.median(_differences(self._levels()[-steps - 1 :])))

    def retrying_steps(self) -> int:
        return _rising([step.retries for step in self.steps])

    def is_compiling(self) -> bool:
        return _rising([step.compilations for step in self.steps]) > 0

    def peak_rose_by(self, least_bytes: float) -> bool:
        return _rising([step.peak_bytes for step in self.steps], least_bytes) > 0

    def _levels(self) -> list[float]:
        """What is alive after each step, less what comes and goes with the batch, such as the batch itself."""
        # Second differences are blind to steady growth, so they show how much follows the batch.
        levels = _differences(_differences([step.tensor_bytes for step in self.steps]))
        batches = _differences(_differences([step.batch_bytes for step in self.steps]))
        following = sum(a * b for a, b in zip(levels, batches, strict=True)) / (sum(b * b for b in batches) or 1)
        return [step.tensor_bytes - max(0, following) * step.batch_bytes for step in self.steps]


def _differences(values: Sequence[float]) -> list[float]:
    return [b - a for a, b in itertools.pairwise(values)]


def _rising(values: Sequence[float], noise: float = 0) -> int:
    """For how many steps in a row, up to the last, the values have risen."""
    return len(list(itertools.takewhile(lambda rise: rise > noise, reversed(_differences(values)))))

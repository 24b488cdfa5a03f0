"""What keeps rising from step to step."""

import itertools
import statistics
from collections.abc import Sequence

from batchfit.recording.recording import Recording

STEPS_THAT_PROVE_A_TREND = 5  # optimizer state, DDP's buckets and lazy layers have all settled by then


def growing_steps(recording: Recording) -> int:
    return _rising(_levels(recording), recording.device.growth_noise_bytes)


def growth_bytes(recording: Recording) -> int | None:
    """How much more memory is alive after every step, if it keeps growing."""
    steps = growing_steps(recording)
    if steps < STEPS_THAT_PROVE_A_TREND:
        return None
    return round(statistics.median(_differences(_levels(recording)[-steps - 1 :])))


def retrying_steps(recording: Recording) -> int:
    return _rising([step.retries for step in recording.steps])


def is_compiling(recording: Recording) -> bool:
    return _rising([step.compilations for step in recording.steps]) > 0


def peak_rose_by(recording: Recording, least_bytes: float) -> bool:
    return _rising([step.peak_bytes for step in recording.steps], least_bytes) > 0


def _levels(recording: Recording) -> list[float]:
    """What is alive after each step, less what comes and goes with the batch, such as the batch itself."""
    steps = recording.steps
    # Second differences are blind to steady growth, so they show how much follows the batch.
    levels = _differences(_differences([step.tensor_bytes for step in steps]))
    batches = _differences(_differences([step.batch_bytes for step in steps]))
    following = sum(a * b for a, b in zip(levels, batches, strict=True)) / (sum(b * b for b in batches) or 1)
    return [step.tensor_bytes - max(0, following) * step.batch_bytes for step in steps]


def _differences(values: Sequence[float]) -> list[float]:
    return [b - a for a, b in itertools.pairwise(values)]


def _rising(values: Sequence[float], noise: float = 0) -> int:
    """For how many steps in a row, up to the last, the values have risen."""
    return len(list(itertools.takewhile(lambda rise: rise > noise, reversed(_differences(values)))))

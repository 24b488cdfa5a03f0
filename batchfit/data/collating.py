"""What a collate function does, as trying it shows."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch.utils.data import default_collate

from batchfit.core.extremes import Tail
from batchfit.data import batches
from batchfit.data.heaviest import shallow_copy
from batchfit.data.loaders import Collate
from batchfit.data.random_state import same_random_state, seed_all

_LEAST_DRAWS = 32  # however slow it is
_TELLING_DRAWS, _TELLING_SECONDS = 256, 0.5  # to tell whether it draws at random
_TAIL_DRAWS, _TAIL_SECONDS = 2000, 5.0
_REPEATS = 8  # of a seed's draw, to show that the seed decides it
TRIAL_DRAWS = 64  # that a trial makes at its own size
_TRIAL_QUANTILE = 0.93  # the heaviest of those is above it 99 times in 100
_MIXED_SAMPLES = batches.MOST_FIELDS + 4  # a list of so many is one field, whose length is that of the longest


@dataclass(frozen=True)
class RandomCollate:
    """Of a collate function that draws a batch's shape at random."""

    seed: int  # of its heaviest draw, which a trial repeats
    stretch: float  # the real run's heaviest draw, against that which a trial gets

    @classmethod
    def of(cls, collate_fn: Collate, samples: list[object], run_draws: float) -> "RandomCollate":
        def draw(seed: int) -> int:
            seed_all(seed)
            return _weight(collate_fn, samples)

        with same_random_state():
            weights = _timed_draws(draw, _TAIL_DRAWS, _TAIL_SECONDS)
            tail = Tail.of(weights)
            seed = weights.index(max(weights))
            is_repeatable = all(draw(seed) == tail.top for _ in range(_REPEATS))  # not with a generator of its own
        reached = tail.top if is_repeatable else sorted(weights)[int(_TRIAL_QUANTILE * len(weights))]
        return cls(seed, tail.extreme(run_draws) / reached if reached else 1.0)


def draws_at_random(collate_fn: Collate, pilot: list[object]) -> bool:
    if collate_fn is default_collate:
        return False
    pair = (pilot * 2)[:2]
    return len(set(_timed_draws(lambda _: _weight(collate_fn, pair), _TELLING_DRAWS, _TELLING_SECONDS))) > 1


def packs(collate_fn: Collate, light: object, heavy: object) -> bool:
    """Whether a heavy sample adds only its own weight to a batch, rather than having the others padded to it."""

    def elements(heavy_count: int) -> int:
        samples = [heavy] * heavy_count + [light] * (_MIXED_SAMPLES - heavy_count)
        lengths = batches.extents(collate_fn(list(map(copy.deepcopy, samples))))[0]
        return sum(length for (_, axis), length in lengths.items() if axis == -1)

    try:
        none, one, every = map(elements, (0, 1, _MIXED_SAMPLES))
    except Exception:  # it may take only samples that its sampler puts together
        return False
    return 0 < one - none <= 2 * (every - none) / _MIXED_SAMPLES


def measuring_collate(
    collate_fn: Collate, pilot: list[object], count: int | None, spare_seconds: float
) -> Callable[[object], object] | None:
    """Measuring after collation is exact but slower. Do it when there is time, or when raw samples would mislead."""
    if collate_fn is default_collate:
        return None

    def timed(copies: int) -> tuple[Callable[[object], object], set[int], float]:
        collate_one = partial(_collate_copies, collate_fn, copies)
        started = time.monotonic()
        weights = {batches.extents(collate_one(sample))[1] for sample in pilot}
        return collate_one, weights, (time.monotonic() - started) / len(pilot) * (count or 0)

    try:
        collate_one, weights, projected = timed(1)
    except Exception:
        collate_one, weights, projected = timed(2)  # it needs several samples, or else this raises its real fault
    raw_weights = {batches.extents(sample)[1] for sample in pilot}
    return collate_one if projected < spare_seconds or 1 in (len(raw_weights), len(weights)) else None


def _collate_copies(collate_fn: Collate, copies: int, sample: object) -> object:
    return collate_fn([shallow_copy(sample) for _ in range(copies)])


def _weight(collate_fn: Collate, samples: Sequence[object]) -> int:
    return batches.extents(collate_fn(list(map(shallow_copy, samples))))[1]


def _timed_draws(draw: Callable[[int], int], most: int, seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    weights: list[int] = []
    while len(weights) < most and (len(weights) < _LEAST_DRAWS or time.monotonic() < deadline):
        weights.append(draw(len(weights)))
    return weights

"""The most that a batch will weigh, which is what counts when samples are packed rather than padded."""

import cmath
import heapq
import itertools
import math
import operator
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from batchfit.core.extremes import RISK

# How samples meet in a batch: in a fixed order, at random, or by a rule that may put all the heaviest together.
Order = Literal["fixed", "random", "any"]

_BINS = 1024  # of weights; rounding up to one adds a thousandth of their spread
_POINTS = 4096  # at which the distribution of a batch's weight is computed; a power of two
_ROUNDING = 0.005  # of a total that is computed at those points
# The chance, for each batch of a shuffled run, that it is heavier than the one that trials run.
_ACCEPTED_RISK = 1e-9
_LEAST_CHANCE = 1e-11  # rounding errors hide any less


@dataclass(frozen=True)
class Replacement:
    """Of a sampler that can put a sample into a batch more than once."""

    odds: Mapping[float, float]  # of drawing each weight; they need not add up to one
    run_samples: float
    as_drawn: Sequence[float] = ()  # where the draws may depend on each other: their weights, in one epoch

    def heaviest_total(self, size: int) -> float:
        chance = RISK / max(1.0, self.run_samples / size)
        # A batch is filled to at least its total, so rounding that is left in would add a whole heavy sample.
        independent = (1 - _ROUNDING) * total_exceeded_with(self.odds, size, chance)
        return max(independent, heaviest_total(self.as_drawn, size, "any")) if self.as_drawn else independent


def heaviest_total(weights: Sequence[float], size: int, order: Order) -> float:
    """Where an epoch has each of these weights once."""
    if size >= len(weights):
        return sum(weights) / len(weights) * size
    sums = array("d", itertools.accumulate(weights, initial=0.0))
    in_order: float = max(map(operator.sub, itertools.islice(sums, size, None), sums))
    if order == "fixed":
        return in_order
    top = sum(heapq.nlargest(size, weights))
    return top if order == "any" else max(in_order, min(top, _chernoff_bound(Counter(weights), size, _ACCEPTED_RISK)))


def total_exceeded_with(odds: Mapping[float, float], size: int, chance: float) -> float:
    """What so many independent draws add up to, but for that chance. A bound alone would cost a fifth of the size."""
    bound = min(size * max(odds), _chernoff_bound(odds, size, chance))
    least = size * min(odds)
    # Larger totals wrap around, and are too rare to matter.
    step = (min(size * max(odds), _chernoff_bound(odds, size, chance / 1000)) - least) / (_POINTS - 2)
    if step <= 0 or chance < _LEAST_CHANCE:
        return bound
    one_draw = [0j] * _POINTS
    whole = sum(odds.values())
    for weight, share in odds.items():
        # Sharing it between two points keeps the mean, and only adds spread.
        point, part = divmod(min((weight - least / size) / step, _POINTS - 2), 1)
        one_draw[int(point)] += share / whole * (1 - part)
        one_draw[int(point) + 1] += share / whole * part
    totals = _fourier([(value**size).conjugate() for value in _fourier(one_draw)])
    from_the_top = itertools.accumulate(value.real / _POINTS for value in reversed(totals))
    rarer = next(index for index, at_least in enumerate(from_the_top) if at_least > chance)
    return min(bound, least + (_POINTS - rarer) * step)


def _fourier(values: list[complex]) -> list[complex]:
    """In plain Python, since a program may lack NumPy, and torch's operations would be recorded."""
    if len(values) == 1:
        return values
    even = _fourier(values[::2])
    odd = [value * cmath.exp(-2j * math.pi * index / len(values)) for index, value in enumerate(_fourier(values[1::2]))]
    return [*map(operator.add, even, odd), *map(operator.sub, even, odd)]


def _chernoff_bound(odds: Mapping[float, float], size: int, chance: float) -> float:
    largest = max(odds)
    spread = max(largest - min(odds), 1.0)
    whole = sum(odds.values())
    shares: dict[float, float] = defaultdict(float)  # by how far below the largest they are, rounded towards it
    for weight, share in odds.items():
        shares[(largest - weight) * _BINS // spread * spread / _BINS] += share / whole

    def bound(rate: float) -> float:
        log_moment = math.log(sum(share * math.exp(-rate * below) for below, share in shares.items()))
        return size * largest + (size * log_moment - math.log(chance)) / rate

    # Every rate gives a bound. These span seven powers of ten.
    return min(bound(10 ** (step / 28 - 4) / spread) for step in range(7 * 28 + 1))

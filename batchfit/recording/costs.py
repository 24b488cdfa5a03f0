"""What a loop's turns cost: the memory that a turn takes for a moment, before and beside its gradients."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from batchfit.core.extremes import Tail
from batchfit.recording import rising_costs

NEARLY = 0.8  # of what a small batch led one to expect, for that to count as met
ANY_BATCH = "any batch"  # as the weight of one that the loop makes itself, from data that varies
_FIRST_TURNS = 5  # that show the usual cost
_SAME = 1.02  # or a slow rise would be a record at every step
_LEFT_OVER = 0.04  # of a cost; the last turn's inputs can make that much difference
_LEAST_DRAWS = 8
_LEAST_LEVELS = 9  # of cost; fewer are some kinds of step, each with what the one before it has left
_ENOUGH_WALKED = 30  # draws; with fewer, as when each epoch draws once, those after the jumps are needed too
_JUST_ABOVE = 1.25  # times the worst batch's cost; draws fill that stretch, and a rare kind of step leaps over it
_QUANTILES = 64  # from which replays draw


@dataclass
class Height:
    """Of the turn in hand. Gradients and the optimizer's state would hide what a small batch takes."""

    _parts: list[int] = field(default_factory=lambda: [0])
    _lowest: int | None = None

    def add(self, start_bytes: int, peak_bytes: int) -> None:
        self._lowest = min(start_bytes, start_bytes if self._lowest is None else self._lowest)
        self._parts[-1] = max(self._parts[-1], peak_bytes - self._lowest)

    def interrupt(self) -> None:
        self._lowest = None
        if len(self._parts) == 1:
            self._parts.append(0)

    @property
    def bytes(self) -> int:
        return sum(self._parts)


@dataclass(frozen=True)
class Spread:
    """Of a cost that is drawn at random."""

    size: int
    usual: float
    width: float  # between the quartiles
    tail: Tail
    draws_per_turn: float
    quantiles: tuple[float, ...] = ()
    inputs_vary: bool = False  # in size; else it comes of values, or of what the model draws


@dataclass
class Costs:
    """Of one loop's turns with batches of one size."""

    size: int
    top: float = 0.0
    first: list[float] = field(default_factory=list)
    input_sizes: set[int] = field(default_factory=set)
    of_worst_batch: float | None = None
    least_of_worst_batch: float = math.inf  # and so with the least of the loop's own draws
    bound: float | None = None  # about the most that a draw costs with a usual batch, where forced ones show that
    bound_cost: float = 0.0  # of the forced turn, which had the worst batch
    # By the batch's weight, so that the data's own variety is left out. A cost that is repeated counts once.
    _series: dict[Hashable, list[float]] = field(default_factory=lambda: defaultdict(list))
    _turns: Counter[Hashable] = field(default_factory=Counter)
    _walked: int | None = None  # of the series, before the first jump, after which a rising run is elsewhere

    @property
    def usual(self) -> float | None:
        """With the worst batch, and nothing else out of the way."""
        if self.of_worst_batch is not None:
            return self.of_worst_batch
        return statistics.median_low(self.first) if self.first else None

    @property
    def draws(self) -> list[float]:
        series = self._series[max(self._turns, key=self._turns.__getitem__)] if self._turns else []
        return series[: self._walked] if self.has_left_its_draws else series

    @property
    def takes_many_levels(self) -> bool:
        """With batches that are alike, and before there are enough draws to extrapolate from."""
        return len(set(self.draws[:_LEAST_DRAWS])) >= _FIRST_TURNS

    @property
    def has_left_its_draws(self) -> bool:
        """It has jumped, and enough were seen before that. A cost may now be high through the run's rise alone."""
        return (self._walked or 0) >= _ENOUGH_WALKED

    @property
    def has_outgrown_bound(self) -> bool:
        return self.bound is not None and self.top > self.bound_cost

    def add(self, cost: float, weight: Hashable | None, has_jumped: bool, has_drawn: bool = True) -> bool:
        """True if it is a record. Without a ``weight``, it is no fair draw."""
        if has_jumped and self._walked is None:
            self._walked = len(self.draws)
        if len(self.first) < _FIRST_TURNS:
            self.first.append(cost)
        if weight is not None:
            self._turns[weight] += 1
            series = self._series[weight]
            if series and not has_drawn and math.isclose(cost, series[-1], rel_tol=_LEFT_OVER):
                series[-1] = cost  # the same draw, now without what the one before it had left
            elif series[-1:] != [cost]:
                series.append(cost)
        is_record = cost > _SAME * self.top or (cost > self.top and len(self.draws) >= _LEAST_DRAWS)
        self.top = max(self.top, cost)
        return is_record

    def expected_of(self, spread: Spread) -> float:
        """What the costliest of those draws would cost at this size, if all samples shared it."""
        own = statistics.median(self.draws) if self.of_worst_batch is None and self.draws else self.usual
        scale = self.size / spread.size
        # The usual cost is known only roughly, from few draws. At most, all of the top follows the batch.
        return min((own or 0) + (spread.tail.top - spread.usual) * scale, spread.tail.top * scale)

    def has_met(self, spread: Spread) -> bool:
        return self.top >= NEARLY * self.expected_of(spread)

    def spread(self) -> Spread | None:
        """None unless the cost varies at random. In a run that rises, it is as at the latest steps."""
        draws = self.draws
        if not self._is_drawn(draws):
            return None
        seen_top = max(draws)
        if rising_costs.rises(draws):
            draws = rising_costs.as_at_the_end(draws)
            if not self._is_drawn(draws) or rising_costs.rises(draws):
                return None
        quantiles = [min(seen_top, cost) for cost in statistics.quantiles(draws, n=_QUANTILES, method="inclusive")]
        low, usual, high = statistics.quantiles(draws, n=4)
        if high <= _SAME * usual:  # most draws end on a floor, which says nothing of those above it
            draws = [cost for cost in draws if cost > _SAME * usual]
            high = statistics.median(draws or [high])
        tail = Tail.of(draws)
        if self.bound is not None and not self.has_outgrown_bound:
            tail = Tail(max(self.bound, seen_top), tail.count, is_bounded=True)
        elif not tail.is_bounded:  # later trials make the costliest draw again, and keep room for what lies beyond it
            tail = replace(tail, top=min(seen_top, tail.top))
        draws_per_turn = len(draws) / max(self._turns.values())
        inputs_vary = len(self.input_sizes) >= _FIRST_TURNS
        return Spread(self.size, usual, high - low, tail, draws_per_turn, tuple(quantiles), inputs_vary)

    def _is_drawn(self, draws: list[float]) -> bool:
        levels = rising_costs.levels_of(draws)
        if len(draws) < _LEAST_DRAWS or len(levels) < (_LEAST_LEVELS if len(draws) >= _ENOUGH_WALKED else _FIRST_TURNS):
            return False
        if rising_costs.follow_a_schedule(draws):
            return False
        just_above = [level for level in levels if 1 < _SAME ** (level - 1) / self.least_of_worst_batch < _JUST_ABOVE]
        # Otherwise the data explains them, but for some rare kind of step, and both are known.
        return ANY_BATCH not in self._turns or len(just_above) >= _FIRST_TURNS

"""At which turn a test of a loop's counts next has a given outcome."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

from batchfit.programs.source_loops import Condition
from batchfit.recording.loops import Count, Loop, Target

_TRIED_IN_A_ROW = 2000  # turns; beyond them, only multiples of the test's own numbers and a lasting change are found
_FURTHEST = 1 << 40


class Forecast:
    """``names`` and ``values`` are the operands'. Those that the loop counts in move on, and the others stay."""

    def __init__(
        self, condition: Condition, names: Sequence[str], values: Sequence[object], wanted: bool, loop: Loop
    ) -> None:
        self._condition = condition
        self._names = names
        self._values = values
        self._wanted = wanted
        self._counts = {position: loop.counts[name] for position, name in enumerate(names) if name in loop.counts}
        # Under accumulation, a count of steps moves once in several turns.
        self.stride = loop.turns_per_step if any(count.rate % 1 for count in self._counts.values()) else 1

    def targets(self, may_stay: bool, last_within: float) -> list[Target]:
        """The next time, if there is one, or the last within so many turns. ``may_stay``: also for a lasting change."""
        strides = self._first_after(0)
        if strides is None or (not may_stay and self.is_wanted(strides + 1)):
            return []
        if last_within < math.inf and (second := self._first_after(strides)):
            left = int(last_within - 1) // self.stride  # the very last turn is run anyway, if there is one
            period = second - strides
            strides += max(0, (left - strides) // period) * period
        return [self._target(strides)]

    def meeting(self, other: "Forecast") -> Target | None:
        """The next turn that both single out, where each recurs. None also if the latest turn was one."""
        if self.is_wanted(0) and other.is_wanted(0):
            return None
        own, others = self.recurrences, other.recurrences
        if not (own and others):
            return None
        if own.step * self.stride < others.step * other.stride:  # the rarer one comes to it in fewer tries
            return other.meeting(self)
        ratio = self.stride / other.stride
        found = (strides for strides in own if self.is_wanted(strides) and other.is_wanted(strides * ratio))
        return next(map(self._target, found), None)

    @cached_property
    def recurrences(self) -> range:
        """None of a test that stays turned."""
        first = self._first_after(0)
        if first is None or self.is_wanted(first + 1) or (second := self._first_after(first)) is None:
            return range(0)
        return range(first, first + _TRIED_IN_A_ROW * (second - first), second - first)

    def _target(self, strides: int) -> Target:
        position, count = next(iter(self._counts.items()))
        value = count.value + count.rate * self.stride * strides
        return Target(self._names[position], value, self._wanted == self._condition.ends_loop_if)

    def is_wanted(self, strides: float) -> bool:
        values = list(self._values)
        for position, count in self._counts.items():
            moved = count.value + count.rate * self.stride * strides
            values[position] = round(moved) if isinstance(values[position], int) else moved
        return self._condition.outcome(values) == self._wanted

    def _first_after(self, start: int) -> int | None:
        fixed = (value for position, value in enumerate(self._values) if position not in self._counts)
        written = [*self._condition.numbers, *(value for value in fixed if type(value) is int)]
        return _first_time(self.is_wanted, start, _multiples(written, self._counts.values(), self.stride, start))


def _multiples(written: Sequence[int], counts: Collection[Count], stride: int, start: int) -> Iterator[int]:
    """The strides around which a count, give or take another of those numbers, next comes to a multiple of one."""
    offsets = {0, *written, *(-number for number in written)}
    for number, offset, count in itertools.product(filter(None, written), offsets, counts):
        step = count.rate * stride
        value = count.value + offset
        multiple = ((value + step * (start + 1)) // number + (step > 0)) * number
        nearest = round((multiple - value) / step)
        yield from range(nearest - 2, nearest + 3)


def _first_time(is_wanted: Callable[[int], bool], start: int, guesses: Iterator[int]) -> int | None:
    end = start + _TRIED_IN_A_ROW
    if found := next(filter(is_wanted, range(start + 1, end)), None):
        return found
    doublings = (end << times for times in range((_FURTHEST // end).bit_length()))
    high = next(filter(is_wanted, sorted(one for one in (*guesses, *doublings) if one >= end)), None)
    if high is None or not is_wanted(high - 1):
        return high
    low = end - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_wanted(middle) else (middle, high)
    return high

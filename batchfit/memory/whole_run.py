"""A whole trial at other sizes, with its late phases and the cache that the earlier ones left."""

import itertools
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchfit.core.units import MIB
from batchfit.memory.events import Event, levels
from batchfit.memory.sizes import tensor_limit
from batchfit.memory.thinning import thinned
from batchfit.memory.trace import StepKind

_MOST_EVENTS = 400_000  # of more, too few sizes could be replayed to find one
_SETTLING_TURNS = 3  # which make the weights and the optimizer's state
_CLEARLY = 1.1
_LASTING = 0.05  # of a step's peak
_STEADY = 0.01  # of steps that are as full, one that keeps less than this is the better to repeat


class WholeRun:
    def __init__(self, events: list[Event], turn_starts: Sequence[int], size: int, weight_counts: set[int]) -> None:
        spans = list(itertools.pairwise(sorted({0, *turn_starts, len(events)})))
        requests = [hash(tuple(count for _, count in events[start:end])) for start, end in spans]
        # A turn that repeats the one before it leaves the cache as it was.
        starts: dict[int, StepKind] = {
            start: "micro-batch" if index and requests[index] == requests[index - 1] else "ordinary"
            for index, (start, _) in enumerate(spans)
        }
        self._events = thinned(events, starts)[0]
        self._size = size
        self._batch_counts = {count for _, count in self._events if count % size == 0} - weight_counts

    @property
    def is_too_long(self) -> bool:
        return len(self._events) > _MOST_EVENTS

    def tensor_limit(self, cap_bytes: int) -> int:
        return tensor_limit(self._events, self._batch_counts, self._size, cap_bytes)

    def events(self, size: int) -> Iterator[Event]:
        scaled = {count: count // self._size * size for count in self._batch_counts}
        return ((block, scaled.get(count, count)) for block, count in self._events)


def heaviest_turn(events: list[Event], turn_starts: Sequence[int]) -> list[Event]:
    """Its own blocks, all freed by its end. Nothing, unless it takes clearly more for a moment than most turns do."""
    heights = {}
    for start, end in itertools.pairwise(sorted({at for at in turn_starts if at <= _MOST_EVENTS})[_SETTLING_TURNS:]):
        alive = list(levels(events[start:end]))
        if alive and alive[-1] < max(alive) / 2:  # else it makes a lasting change
            heights[start, end] = max(alive)
    span = max(heights, key=heights.__getitem__, default=None)
    if span is None or heights[span] < _CLEARLY * statistics.median_high(heights.values()):
        return []
    born = dict.fromkeys(block for block, count in events[slice(*span)] if count)
    own = [event for event in events[slice(*span)] if event[0] in born]
    freed = {block for block, count in own if not count}
    return [*own, *((block, 0) for block in born if block not in freed)]


class LateSteps(NamedTuple):
    """Where they lie in the trace. They differ if memory came to stay after the heaviest, which may yet recur."""

    heaviest: tuple[int, int]  # by what it takes for a moment
    fullest: tuple[int, int]  # with all that is held beside it


def late_steps(events: list[Event], step_ends: Sequence[int], piling_turn_ends: Sequence[int]) -> LateSteps | None:
    """None unless one has more in use than any before the first of these ends."""
    alive = list(levels(events[:_MOST_EVENTS]))
    peaks = {}
    steady = set()
    for start, end in itertools.pairwise(step_ends):
        if not 0 < start < end <= len(alive):
            continue
        peak = max(alive[start:end])
        kept = (alive[end - 1] - alive[start - 1]) / max(1, peak)
        # A step that keeps what it took is a lasting change or a pile, and would add up if it were repeated. One that
        # lets a pile go has its join in it, which does not follow the size, and which the pile's own replays have.
        if kept < _LASTING and not (piling_turn_ends and kept < -_LASTING):
            peaks[start, end] = peak
        if kept < _STEADY:
            steady.add((start, end))
    # Nor does a whole pass that piles up grow with the size: it has fewer turns.
    alone = [(a, b) for a, b in peaks if bisect_left(piling_turn_ends, b) - bisect_right(piling_turn_ends, a) < 2]
    fullest = max(alone, key=lambda span: (peaks[span] // MIB, span in steady), default=None)
    if not fullest or peaks[fullest] <= 1.02 * max(alive[: step_ends[0]], default=0):
        return None
    heights = {span: peaks[span] - alive[span[0] - 1] for span in alone if span <= fullest}
    heaviest = max(heights, key=heights.__getitem__)
    return LateSteps(heaviest if heights[heaviest] > _CLEARLY * heights[fullest] else fullest, fullest)

"""The turns that a trial must not jump over. A distance is the number of turns that come before one."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording.loops import Count, Loop, Pass
from batchfit.recording.recording import Recording

_ROUND_NUMBERS = frozenset(factor * 10**power for power in range(2, 10) for factor in (1, 2, 3, 5))
_SHARES = (*(tenths / 10 for tenths in range(1, 10)), 1 / 4, 1 / 3, 3 / 4)
_PARTS_OF_RUN, _PARTS_OF_CYCLIC_RUN = 20, 200
_LAST_EPOCHS = 2  # the very last may be too short for what recurs
LANDMARK_SHARE = 0.75  # of the most time that a trial may take, so that the run's end is still reached
TESTED, MARKED = "a test in the program turns out otherwise there", "an earlier trial met something new there"
LANDMARK, CLOSING = "programs single out such a step", "the run's last steps need a proof of their own"


class Stop(NamedTuple):
    distance: int
    reason: str


def nearest(recording: Recording, run: Pass, time: TimeSpent, has_epochs: bool = False) -> Stop | None:
    """Within this pass. One that was passed only just now still counts, as counts are not that exact."""
    found = [*_of_targets(run), *_of_marks(recording, run), *_of_closing(recording, run, has_epochs)]
    if recording.request.scouts and not has_epochs and time.has_overtime(LANDMARK_SHARE):
        found += landmarks(recording, run)
    if run.loop.holds_graphs and run.length and not has_epochs:
        found.append(Stop(run.length - run.index - 2, "its last turns may leave their graphs to the next pass"))
    least = 0 if has_epochs else -run.loop.turns_per_step
    return min((stop for stop in found if least <= stop.distance < run.turns_left), default=None)


def is_near(recording: Recording, run: Pass) -> bool:
    """Whether the next batch may be the one in hand when a test turns, or a mark comes round."""
    loop = run.loop
    if loop.driver and (driving := loop.driver.open_pass):
        return driving.is_at_mark
    around = (outer.open_pass for outer in recording.course.loops.values() if loop in outer.inner and loop.trains)
    # What the last micro-batch leaves is alive in the work that follows the step.
    is_at_either_end = run.index < loop.turns_per_step or run.turns_left == 1
    if is_at_either_end and any(outer and outer.is_at_mark for outer in around):
        return True
    stops = [*_of_targets(run, with_ends=False), *_of_marks(recording, run)]
    return any(-loop.turns_per_step < stop.distance < lead_in(loop) + 1 for stop in stops)


def lead_in(loop: Loop) -> int:
    """A step is reached through the one before it."""
    return loop.turns_per_step + loop.lag


def closing_turns(loop: Loop) -> int:
    """The worst batches and the draws may be those of a loader that it takes from."""
    proof_steps = max(1, *(one.worst_count for one in (loop, *loop.inner))) + 2
    draws = max(len(one.draws) for one in (loop, *loop.inner))
    between_draws = max(0, draws - 1) * lead_in(loop)
    return proof_steps * loop.turns_per_step + loop.lag + draws + between_draws


def is_closing(recording: Recording, run: Pass) -> bool:
    """Whether this is among the last passes of a run whose steps have grown, or may have."""
    # Growth by the count of steps can be lost in the variety of the batches, or be rounded away at the scout's size.
    # A loader that a loop over steps takes from has no last batch of its own, which would be a full one.
    may_end_small = not recording.request.scouts and any(loop.driver and loop.can_lighten for loop in run.loop.inner)
    varies = any(loop.worst_count for loop in (run.loop, *run.loop.inner))
    may_hide_growth = run.loop.counts and (varies or may_end_small)
    may_have_grown = recording.earlier.has_grown or recording.course.records or may_hide_growth
    return bool(may_have_grown) and is_among_last_passes(recording, run)


def is_among_last_passes(recording: Recording, run: Pass) -> bool:
    """Of a loop that trains, and leads any others that go in step with it."""
    loop = run.loop
    if not loop.trains or loop.driver or loop.leader or (run.length or math.inf) <= loop.turns_per_step:
        return False
    around = [outer.open_pass for outer in recording.course.loops.values() if run.loop in outer.inner]
    if around:
        return all(outer.index + _LAST_EPOCHS >= (outer.length or 0) for outer in around if outer)
    last_end = max((end for end in run.loop.turns_until_ends() if end < math.inf), default=0)
    passes = recording.earlier.passes.get(run.loop.name, 0)
    return last_end <= _LAST_EPOCHS * (run.length or math.inf) and run.number + _LAST_EPOCHS >= passes


def is_due_to_close(recording: Recording, run: Pass) -> bool:
    return any(stop.distance == 0 for stop in _of_closing(recording, run, has_epochs=False))


def landmarks(recording: Recording, run: Pass) -> list[Stop]:
    """Where each count next comes to a round number, or one that the program names or holds; and shares of the run."""
    loop = run.loop
    counts = {**loop.counts, **({"": Count(run.index + 1, 1)} if loop.is_range else {})}
    numbers = _ROUND_NUMBERS | recording.course.named_numbers | recording.course.held_numbers
    distances: set[int] = set()
    for name, (value, rate) in counts.items():
        seen = max(value - 2 * rate, run.furthest_before.get(name, -math.inf))
        coming = heapq.nsmallest(4, (one for one in numbers if one > seen)) if rate > 0 else []
        distances.update(math.ceil((number - value) / rate) - 1 for number in coming)
    if counts and run.length:
        distances.update(int(run.length * share) - run.index - 1 for share in _shares_of(recording, run))
    if (most := min([run.turns_left, *loop.turns_until_ends()])) == math.inf:
        # Beyond its end, a program may ask for any amount of memory. A loop's own end is mostly a number that it names.
        most = max(recording.course.named_numbers, default=0) - run.index if loop.is_range else 0
    return [Stop(distance, LANDMARK) for distance in distances if -1 <= distance < most]


def _shares_of(recording: Recording, run: Pass) -> Sequence[float]:
    """A schedule that rises and falls again can have its top anywhere."""
    is_cyclic = run.loop.climbs.has_come_down and not run.loop.spread
    if run.number == 0 and not is_cyclic:
        return _SHARES
    around = (outer.open_pass for outer in recording.course.loops.values() if run.loop in outer.inner)
    passes = max((outer.length or 0 for outer in around if outer), default=0)
    parts = math.ceil(_PARTS_OF_RUN / passes) if passes and run.loop.trains else 1
    if is_cyclic:
        parts = math.ceil(_PARTS_OF_CYCLIC_RUN / max(1, passes))
    return [part / parts for part in range(1, parts)]


def _of_targets(run: Pass, with_ends: bool = True) -> Iterator[Stop]:
    loop = run.loop
    for target in (target for one in (loop, *loop.inner) for target in one.targets):
        if (turns := loop.turns_until(target)) < math.inf and (with_ends or not target.ends_loop):
            yield Stop(math.ceil(turns - 1e-6) - 1, TESTED)


def _of_marks(recording: Recording, run: Pass) -> Iterator[Stop]:
    for _, at in recording.course.awaited_in(run.loop):
        distances = run.distances_to(at)
        if run.loop.is_range and at.index > lead_in(run.loop) and not at.at_end:  # every pass has its ends anyway
            distances.append(at.index - run.index - 1)
        yield from (Stop(distance, MARKED) for distance in distances)


def _of_closing(recording: Recording, run: Pass, has_epochs: bool) -> Iterator[Stop]:
    if run.length and not has_epochs and not run.has_closed and is_closing(recording, run):
        yield Stop(max(0, int(run.turns_to_come) - closing_turns(run.loop)), CLOSING)

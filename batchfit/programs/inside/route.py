"""Where a trial spends full batches, where it walks on with small ones, and where it jumps ahead.

The scout walks a thousand steps and then rushes through the remaining epochs, marking all that is new. Later trials
walk only as far as a mark lies ahead, and serve full batches around it. A validation also looks for itself, since
only it has the real number of steps in an epoch.
"""

import bisect
import math
from collections.abc import Callable, Iterator

from batchfit.programs import piles
from batchfit.programs.inside.clock import Clock
from batchfit.programs.inside.loops import ORDINARY, SMALL, Loop, Pass
from batchfit.programs.inside.named_numbers import NamedNumbers
from batchfit.programs.inside.novelty import Novelty
from batchfit.programs.records import Mark, Order, Position

_TRAINING_WALK, _OTHER_WALK, _LONGEST_WALK = 1030, 260, 10_030  # steps; just past the intervals that people choose
_WALK_SHARE, _MARK_SHARE, _FILL_SHARE = 0.4, 0.75, 0.6  # of the trial's time
_SCOUT_RUSH, _RUSH = 5, 2  # turns of a pass that is cut short; the scout's show whether memory piles up
_PILE_WALK = 48  # turns that the scout takes in every loop, to see the shape of a pile
_PILE_TURNS = 16
_PILE_SHARE = 0.005  # of the budget; a smaller pile is only computed
_NOT_WORTH_SKIPPING_SECONDS = 0.5
_MOST_EPOCHS = 500  # a longer range around other loops counts steps


class Route:
    def __init__(
        self,
        order: Order,
        clock: Clock,
        novelty: Novelty,
        loops: dict[str, Loop],
        has_waiting_branch: Callable[[], bool],
        numbers: NamedNumbers,
    ) -> None:
        self._order, self._clock, self._novelty, self._loops = order, clock, novelty, loops
        self._has_waiting_branch, self._numbers = has_waiting_branch, numbers
        self._waiting_checked: tuple[int, bool] = (-1, False)
        self._landmarks: dict[int, list[int]] = {}
        self.piles = dict(order.learned.piles)
        self.budget_bytes: int | None = None
        self.optimizer_steps = 0

    def next_batch(self, run: Pass) -> tuple[int, bool]:
        """What to serve, and whether the pass ends with it."""
        loop, index = run.loop, run.index + 1
        if not loop.works or run.idle > loop.lag:
            return ORDINARY, False
        is_natural_end = index + 1 == run.length
        ends_step = (index + 1) % loop.turns_per_step == 0 or is_natural_end
        may_prove = not self._is_check_before_pile(run)
        is_ready = ends_step and index >= loop.lag and SMALL not in run.latest(loop.lag + 1)
        # Replays put the worst batch anywhere beside a pile, but only the real last one shows what an epoch leaves.
        ends_pile = is_natural_end and loop.name in self.piles and any(kind >= 0 for kind in run.kinds)
        if may_prove and loop.worst_left and is_ready and not (ends_pile and self._order.request.validation):
            return loop.worst_left[0], False
        marked = self._marked(run, index)
        if marked is not None and marked >= 0:
            return marked, False
        followers = [other for other in self._loops.values() if other.leader is loop]
        is_proving = may_prove and any(one.is_proving for one in (loop, *followers))
        is_needed = self._builds_pile(run) or is_proving
        is_last = is_natural_end or (ends_step and not is_needed and self._may_cut(run, index))
        # What the last batch leaves behind is alive in whatever follows the pass.
        ends_full = run.has_full_turn or self._is_end_marked(run)
        nears_end = run.length is not None and index + 1 + loop.lag >= run.length
        if is_last and not is_natural_end and ends_full and SMALL in run.latest(loop.lag):
            return ORDINARY, False
        may_be_small = loop.can_lighten and all(other.can_lighten for other in followers)
        is_full = is_needed or marked is not None or (ends_full and (is_last or nears_end)) or not may_be_small
        return ORDINARY if is_full else SMALL, is_last and not is_natural_end

    def next_index(self, run: Pass) -> int:
        """Of a range, whose turns cannot be made smaller, but can be left out."""
        loop, index, length, clock = run.loop, run.index + 1, run.length or 0, self._clock
        driven = [other for other in self._loops.values() if other.driver is loop]
        has_epochs = bool(loop.inner - set(driven)) and length <= _MOST_EPOCHS
        if not run.works or index - run.landed_at < (1 if has_epochs else 3) or loop.name in self._never_cut:
            return index
        seconds_needed = (length - index) * min(loop.full_seconds, default=0.0)
        if has_epochs:
            stride = math.ceil(seconds_needed / max(_FILL_SHARE * clock.left, 1e-9)) if index > 1 else 1
        else:
            stride = 1 if seconds_needed < _NOT_WORTH_SKIPPING_SECONDS and loop.turns < _LONGEST_WALK else length
        if stride <= 1 or any(one.is_proving or self._builds_pile(one.current) for one in (loop, *driven)):
            return index
        if loop.widths_vary and not driven and clock.is_before(_FILL_SHARE):
            return index
        is_cheap = self._order.scouts or any(other.can_lighten for other in driven)
        if not has_epochs and (self._explores(loop, is_cheap) or self._walks_to_mark(run, index, is_cheap)):
            return index
        stops = [index + stride - 1, length - (1 if has_epochs else 2)]
        stops += [at.index - (not has_epochs) for _, at in self._marks_in(loop) if at.index + 1 >= index]
        if self._order.scouts and not has_epochs and clock.is_before(_MARK_SHARE):
            stops.append(self._next_landmark(index, length))
        return max(index, min(stops))

    def passed_over(self, loop: Loop, real_turns: float) -> list[str]:
        """What the real run does by the count of its steps, and neither the scout nor this trial got to."""
        steps, real_steps = loop.turns // loop.turns_per_step, real_turns / loop.turns_per_step
        walked = max(steps, self._order.learned.scouted_steps)
        found = [
            f"{name.strip('_')} ({at:,})" for name, at in self._numbers.intervals.items() if walked < at <= real_steps
        ]
        marks = ((mark, at) for mark, at in self._marks_in(loop) if mark.where and _is_counted(at, loop))
        return found + [mark.where for mark, at in marks if loop.turns < at.turns <= real_turns]

    @property
    def _never_cut(self) -> set[str]:
        return self._order.learned.never_cut

    def _is_check_before_pile(self, run: Pass) -> bool:
        """A worst batch in a sanity check would leave large blocks, in which the pile packs too well."""
        is_check = run.number == 0 and run.loop.name in self._order.learned.opens_briefly
        return is_check and bool(self.piles) and self._order.request.validation

    def _may_cut(self, run: Pass, index: int) -> bool:
        loop = run.loop
        rush = (_SCOUT_RUSH if self._order.scouts else _RUSH if loop.can_lighten else 1) + loop.lag
        if index + 1 < rush or not run.works or loop.name in self._never_cut or loop.driver or loop.leader:
            return False
        is_cheap = self._order.scouts or loop.can_lighten
        return not self._explores(loop, is_cheap) and not self._walks_to_mark(run, index, True)

    def _explores(self, loop: Loop, is_cheap: bool) -> bool:
        order = self._order
        if order.scouts and loop.turns < _PILE_WALK * loop.turns_per_step and self._clock.is_before(_MARK_SHARE):
            return True
        if not (is_cheap and (order.scouts or order.request.validation) and self._clock.is_before(_WALK_SHARE)):
            return False
        if not loop.trains:
            return order.scouts and loop.turns < _OTHER_WALK
        steps = loop.turns // loop.turns_per_step
        if _TRAINING_WALK <= steps < _LONGEST_WALK and self._waiting_checked[0] != steps // 100:
            self._waiting_checked = (steps // 100, self._has_waiting_branch())
        if steps < _TRAINING_WALK or steps >= _LONGEST_WALK:
            return steps < _TRAINING_WALK
        intervals = () if loop.is_range else self._numbers.intervals.values()
        return self._waiting_checked[1] or any(steps - 3 < interval < _LONGEST_WALK for interval in intervals)

    def _marks_in(self, loop: Loop) -> Iterator[tuple[Mark, Position]]:
        return ((mark, at) for mark in self._novelty.awaited.values() if (at := mark.positions.get(loop.name)))

    def _walks_to_mark(self, run: Pass, index: int, is_cheap: bool) -> bool:
        loop, reach = run.loop, run.loop.lag + 2
        for mark, at in self._marks_in(loop) if self._clock.is_before(_MARK_SHARE) else ():
            if is_cheap and not at.at_end and self._is_its_pass(run, mark) and index <= at.index + reach:
                return True
            # A jump to its index comes first. If that does not bring it, the program counts its steps itself.
            can_jump = not is_cheap and loop.furthest_index <= at.index + reach and at.index < (run.length or 0)
            is_ahead = loop.turns <= at.turns + reach or (loop.trains and self.optimizer_steps <= mark.steps)
            if is_ahead and not can_jump and _is_counted(at, loop):
                return True
        return False

    def _marked(self, run: Pass, index: int) -> int | None:
        """The batch that an awaited mark calls for: the worst on the turn itself, and ordinary ones around it."""
        loop, found = run.loop, None
        for mark, at in self._marks_in(loop):
            distances = [at.turns - loop.turns - 1] * (not at.at_end or _is_counted(at, loop))
            if not at.at_end and (self._is_its_pass(run, mark) or loop.furthest_index <= at.index + 1):
                distances.append(at.index - index)
            if loop.worst_count and loop.lag in distances and _is_counted(at, loop):
                return 0
            steps_ahead = mark.steps - self.optimizer_steps if loop.trains and _is_counted(at, loop) else -1
            if any(-1 <= ahead <= loop.lag + 1 for ahead in distances) or 0 <= steps_ahead <= 1 + bool(loop.lag):
                found = ORDINARY
        return found

    def _is_end_marked(self, run: Pass) -> bool:
        return any(at.at_end and self._is_its_pass(run, mark) for mark, at in self._marks_in(run.loop))

    def _is_its_pass(self, run: Pass, mark: Mark) -> bool:
        """By the epoch's own number where there is one, as a trial may have left epochs out."""
        for outer in self._loops.values():
            if run.loop in outer.inner and outer.current and outer.current.is_open and outer is not run.loop.driver:
                at = mark.positions.get(outer.name)
                if at and at.index == outer.current.index:
                    return True
        return mark.positions[run.loop.name].pass_number == run.number

    def _builds_pile(self, run: Pass | None) -> bool:
        """A few full batches show how fast a pile grows. One that matters is then really built, if there is time."""
        pile = self.piles.get(run.loop.name) if run else None
        if not run or not pile or run.number < pile.first_pass or run.loop.has_filled:
            return False
        loop = run.loop
        wanted = max(_PILE_TURNS, 5 * loop.turns_per_step)  # replays need three steps that are alike
        if len(run.levels.full_rises) < wanted and run.index < 4 * wanted + loop.lag:
            return True
        if loop.fills_until is None:
            turns = min(filter(None, (pile.span and pile.span + run.index, run.length)), default=0)
            matters = piles.rate_of(run.levels) * turns > _PILE_SHARE * (self.budget_bytes or 0)
            seconds = (turns - run.index) * sum(loop.full_seconds) / max(1, len(loop.full_seconds))
            is_affordable = self._order.request.validation and seconds < _FILL_SHARE * self._clock.left
            loop.fills_until = turns if matters and is_affordable else 0
        loop.has_filled = run.index + 1 >= loop.fills_until or not self._clock.is_before(0.9)
        return not loop.has_filled

    def _next_landmark(self, index: int, length: int) -> int:
        """Just before the next step that the program may single out: a round one, or a number that it names."""
        if length not in self._landmarks:
            round_numbers = {factor * 10**power for power in range(2, 10) for factor in (1, 2, 3, 5)}
            shares = {length * tenths // 10 for tenths in range(1, 10)} | {length // 4, length // 3, 3 * length // 4}
            self._landmarks[length] = sorted(number - 1 for number in round_numbers | shares | self._numbers.all)
        landmarks = self._landmarks[length]
        position = bisect.bisect_left(landmarks, index - 1)
        return landmarks[position] if position < len(landmarks) else length


def _is_counted(at: Position, loop: Loop) -> bool:
    """What comes at the start or the end of a pass follows the epochs, and no walk brings it nearer."""
    return not at.at_end and at.index > loop.lag + (2 * _SCOUT_RUSH if at.pass_number else 1)

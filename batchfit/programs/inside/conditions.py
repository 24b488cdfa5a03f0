"""Watch the tests in the user's code, to tell at which step each turns out otherwise, and which never will."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from batchfit.data.numpy_if_present import NumpyArray
from batchfit.programs.inside.forecast import Forecast
from batchfit.programs.inside.frames import MISSING, evaluate
from batchfit.programs.source_loops import Condition, condition_of
from batchfit.recording.loops import Course, Loop, Pass, Target

_MOST_KEPT_ITEMS = 2000  # of a collection, as in ``step in milestones``
_MOST_COMBINATIONS = 1_000_000  # of its operands' values, which take a fraction of a second to try
_AFTERMATH = 3  # turns in which what a branch did must show
_MOST_USES = 12  # of one test; more are a loop over parameters or samples
_MOST_EVENTS = 100  # that are visited one by one, to bring a count of them to its test
_MOST_REVISITS = 8  # a run that changes more often rises steadily, and each visit may save a large model
_SELDOM = 0.05  # of a test's outcomes; one that ends a step of micro-batches turns more often
_OBJECT = object()  # in place of a value that is not kept


class _State(NamedTuple):
    """Of the run, to tell what a branch has done."""

    turn: int
    novelties: int
    records: int
    keeps: int
    step_costs: dict[tuple[str, bool], float]

    def is_costlier_than(self, before: _State) -> bool:
        """One rise can be too slight for a record, and a hundred of them still fill the memory."""
        latest = next(reversed(self.step_costs), None)
        return latest is not None and self.step_costs[latest] > before.step_costs.get(latest, math.inf)


@dataclass(eq=False)
class _Seen:
    names: list[str]
    values: list[object] = field(default_factory=list)
    least: dict[int, float] = field(default_factory=dict)  # of each operand that is a number
    most: dict[int, float] = field(default_factory=dict)
    outcomes: Counter[bool] = field(default_factory=Counter)
    outcome: bool = False
    turned_to: set[bool] = field(default_factory=set)  # not its first outcome, which all that is made once comes with
    is_opaque: bool = False  # it rests on computed values, which a trial does not share with the real run
    read_in: int = -1  # the latest turn
    solved: tuple[object, list[Target]] = (None, [])
    # Of the last time that it changed:
    changed_in: int = -_AFTERMATH
    was_eventful: bool = False
    was_costlier: bool = False  # than the step before, if not than all others
    has_raised_cost: bool = False
    state: _State | None = None  # once its branch had shown what it does
    revisits: int = 0  # after other changes

    @property
    def can_be_solved(self) -> bool:
        return bool(self.outcomes) and not self.is_opaque and _OBJECT not in self.values

    @property
    def varying(self) -> list[int]:
        return [position for position, least in self.least.items() if least != self.most[position]]

    @property
    def rare_outcome(self) -> bool:
        return not self.outcomes.most_common(1)[0][0]

    def forecast(self, condition: Condition, loop: Loop) -> Forecast:
        return Forecast(condition, self.names, self.values, self.rare_outcome, loop)


class Conditions:
    """Tests are read from the first step on. Each time that a turn makes one, as for each hook, is a use of it."""

    def __init__(self, course: Course, scouts: bool) -> None:
        self.operands: dict[str, float] = {}  # those that are numbers, as last seen
        self.event_counts: set[str] = set()  # the texts of those that the program adds to only now and then
        self._course = course
        self._scouts = scouts
        self._seen: dict[Condition, dict[object, _Seen]] = defaultdict(dict)  # by use
        self._calls: Counter[tuple[Condition, int]] = Counter()  # in this turn, by the calling line
        self._in_aftermath: dict[_Seen, _State] = {}  # as each test turned
        self._meetings: dict[tuple[_Seen, _Seen], Target | None] = {}
        self._turn = 0

    @property
    def awaits_aftermath(self) -> bool:
        """A test has only just turned, and what its branch did has yet to show."""
        return bool(self._in_aftermath)

    def next_turn(self) -> None:
        self._turn += 1
        self._calls.clear()
        if not self._in_aftermath:
            return
        now = self._state()
        for seen, before in list(self._in_aftermath.items()):
            seen.was_eventful |= (now.novelties, now.records) != (before.novelties, before.records)
            has_new_record = (now.records, now.keeps) != (before.records, before.keeps)
            seen.has_raised_cost = has_new_record or now.is_costlier_than(before)
            seen.was_costlier |= seen.has_raised_cost
            seen.state = now
            if now.turn >= before.turn + _AFTERMATH:
                del self._in_aftermath[seen]
                if seen.outcome in seen.turned_to and not self._scouts:
                    self._begin_stage()

    def watch(self, condition: Condition, where: str, frame: FrameType) -> None:
        uses = self._seen[condition]
        calling_line = frame.f_back.f_lineno if frame.f_back else 0
        self._calls[condition, calling_line] += 1
        use = calling_line, self._calls[condition, calling_line]
        if use not in uses and len(uses) < _MOST_USES:
            place = f"{where}, use {len(uses) + 1}" if uses else where
            uses[use] = _Seen([f"{operand} at {place}" for operand in condition.operands])
        if (seen := uses.get(use)) is None or seen.is_opaque:
            return
        values = evaluate(condition.read, frame)
        if values is MISSING:  # behind another test that failed
            return
        if any(isinstance(value, (torch.Tensor, NumpyArray)) for value in values):
            seen.is_opaque = True
            return
        self._add_values(condition, seen, values)

    def watch_interval(self, name: str, every: int, count: int) -> None:
        """A trainer's own test, by which it evaluates or saves at each multiple."""
        condition = _is_multiple(every)
        self._add_values(condition, self._seen[condition].setdefault(name, _Seen([name], was_eventful=True)), [count])

    def _add_values(self, condition: Condition, seen: _Seen, values: Sequence[object]) -> None:
        if (outcome := condition.outcome(values)) is None:
            return
        seen.read_in = self._turn
        seen.values = [_kept(value) for value in values]
        for position, value in enumerate(seen.values):
            if isinstance(value, (int, float)) and not isinstance(value, bool):
                self.operands[seen.names[position]] = value
                seen.least[position] = min(value, seen.least.get(position, value))
                seen.most[position] = max(value, seen.most.get(position, value))
        is_rare = seen.outcomes[outcome] <= seen.outcomes[not outcome]
        if seen.outcomes and outcome != seen.outcome and is_rare:
            seen.changed_in = self._turn
            seen.revisits += self._has_changed_since(seen)
            seen.state = self._state()
            if outcome not in seen.turned_to or seen.has_raised_cost:
                self._in_aftermath.setdefault(seen, seen.state)
            seen.turned_to.add(outcome)
            for run in self._course.open_passes():
                if any(name in run.loop.counts for name in seen.names):
                    run.is_singled_out = True
                    run.is_rare_by_count |= seen.outcomes[outcome] < _SELDOM * seen.outcomes.total()
        seen.outcome = outcome
        seen.outcomes[outcome] += 1

    def targets(self, run: Pass, fell_behind: Collection[str], is_closing: bool) -> Iterator[Target]:
        """Of the tests whose operands move with this loop, and with none inside it.

        Each is taken to the outcome that it has not turned to. One that recurs is visited for as long as that raises
        the cost, keeps memory or counts towards another test. Since the steps may have grown, a scout visits it again
        after any other change, and every trial once more as the run closes.
        """
        loop = run.loop
        tests = [(condition, seen) for condition, uses in self._seen.items() for seen in uses.values()]
        waiting = {seen.read_in for condition, seen in tests if self._waits_for_events(condition, seen)}
        eventful = []
        for condition, seen in tests:
            moving = [name for name in seen.names if name in loop.counts]
            if not moving or not seen.can_be_solved or any(name in fell_behind for name in moving):
                continue
            if any(name in inner.counts for inner in loop.inner for name in moving):
                continue
            is_new = seen.rare_outcome not in seen.turned_to
            if self._scouts and not is_new and (seen.was_eventful or seen.was_costlier):
                eventful.append((condition, seen))
            is_counted = seen.changed_in in waiting
            recurs = seen.has_raised_cost or is_counted
            recurs |= self._scouts and seen.was_eventful and self._has_changed_since(seen)
            if not (is_new or recurs or (is_closing and seen.was_eventful)):
                continue
            fixed = [value for name, value in zip(seen.names, seen.values, strict=True) if name not in moving]
            rates = [loop.counts[name].rate for name in moving]
            question = (fixed, rates, run.number, seen.changed_in, recurs, is_closing)
            is_past = any(loop.turns_until(target) < 0 for target in seen.solved[1])
            if question != seen.solved[0] or is_past:
                # One that stays turned has done so already, or starts a count anew, and then turns after any jump.
                may_stay = len(seen.outcomes) == 1 or is_counted
                turns_to_come = math.inf if is_new or recurs else run.turns_to_come
                seen.solved = question, seen.forecast(condition, loop).targets(may_stay, turns_to_come)
            yield from seen.solved[1]
        yield from self._meetings_of(eventful, loop)

    def _meetings_of(self, tests: list[tuple[Condition, _Seen]], loop: Loop) -> Iterator[Target]:
        """Two kinds of work that recur can cost more on one step than either alone. Each pair is visited once."""
        for (condition, seen), (other_condition, other) in itertools.combinations(tests, 2):
            if (seen, other) not in self._meetings:
                forecast = seen.forecast(condition, loop)
                self._meetings[seen, other] = forecast.meeting(other.forecast(other_condition, loop))
            if (target := self._meetings[seen, other]) and loop.turns_until(target) > 0:
                yield target

    def never_is(self, condition: Condition, outcome: bool, fell_behind: Collection[str]) -> bool:
        """In the real run. One with no use was decided before the first step, by what that has too."""
        return all(self._never_is(condition, seen, outcome, fell_behind) for seen in self._seen[condition].values())

    def _never_is(self, condition: Condition, seen: _Seen, outcome: bool, fell_behind: Collection[str]) -> bool:
        """Its counts went through all their values here too, if mostly in jumps."""
        if seen.is_opaque or not seen.outcomes or seen.outcomes[outcome] or set(seen.names) & set(fell_behind):
            return False
        if seen.least and not self._course.reached_end:
            return False
        has_jumped = any(loop.skipped_turns for loop in self._course.working_loops)
        if has_jumped and self.event_counts.intersection(condition.operands):
            return False
        varying = seen.varying
        is_steady = seen.outcomes.total() > 1 and not varying
        if any(isinstance(value, float) for value in seen.values) and not is_steady:
            return False
        if not varying:
            return True
        choices: list[Sequence[object]] = [[value] for value in seen.values]
        for position in varying:
            choices[position] = range(int(seen.least[position]), int(seen.most[position]) + 1)
        if _OBJECT in seen.values or math.prod(map(len, choices)) > _MOST_COMBINATIONS:
            return False
        return all(condition.outcome(values) != outcome for values in itertools.product(*choices))

    def is_foreseen(self, condition: Condition, fell_behind: Collection[str]) -> bool:
        """Whether its operands are fixed, or are counts that a jump can take to where it turns."""
        counted = {name for loop in self._course.loops.values() for name in loop.counts}.difference(fell_behind)
        uses = [seen for seen in self._seen[condition].values() if not self._waits_for_events(condition, seen)]
        varying = {seen.names[position] for seen in uses for position in seen.varying}
        return not any(seen.is_opaque for seen in uses) and varying <= counted

    def _state(self) -> _State:
        course = self._course
        return _State(self._turn, course.novelty.count, course.records, course.keeps, dict(course.step_costs))

    def _waits_for_events(self, condition: Condition, seen: _Seen) -> bool:
        """Whether it would turn if an event that it counts came some more times. No jump moves such a count."""
        counting = [text in self.event_counts for text in condition.operands]
        if not any(counting) or not seen.can_be_solved or seen.turned_to or condition.ends_loop_if is not None:
            return False
        if seen.outcomes.total() > _MOST_EVENTS:
            return False

        def after(events: int) -> list[object]:
            pairs = zip(seen.values, counting, strict=True)
            return [value + events if counts and type(value) is int else value for value, counts in pairs]

        return any(condition.outcome(after(events)) == (not seen.outcome) for events in range(_MOST_EVENTS))

    def _begin_stage(self) -> None:
        """A test has turned and stayed so. What comes by chance can come in this part of the run too."""
        for loop in self._course.working_loops:
            if loop.trains and not loop.draws_left:
                loop.draw_again()

    def _has_changed_since(self, seen: _Seen) -> bool:
        if seen.state is None or seen.revisits >= _MOST_REVISITS:
            return False
        now = self._state()
        return now.novelties > seen.state.novelties or now.is_costlier_than(seen.state)


@functools.cache  # tests are told apart by identity
def _is_multiple(every: int) -> Condition:
    condition = condition_of(ast.parse(f"count > 0 and count % {every} == 0", mode="eval").body, None)
    assert condition is not None
    return condition


def _kept(value: Any) -> object:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    is_collection = isinstance(value, (tuple, list, set, frozenset)) and len(value) <= _MOST_KEPT_ITEMS
    return tuple(value) if is_collection and all(type(item) in (int, str) for item in value) else _OBJECT

"""A pass that piles up, as epoch after epoch, with its batches in other orders.

What a step keeps is cut from the blocks that earlier ones left. So whether the pile fits depends on the order of the
batches, and on the cache that the last epoch's short batch, join and evaluation left. A trial builds it only once.
"""

import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from batchfit.memory.events import Event
from batchfit.memory.replay import LESS_ROOM, Runs
from batchfit.memory.thinning import reaching_outside

_EPOCHS = 4  # each begins in the cache that the one before it left
_RUNS, _RUNS_OF_EQUAL_STEPS = 24, 3  # equal steps have only one order, so they differ in their room alone
# One for each room. Sorted data outgrows its blocks more often than any other order of it.
_RUNS_IN_ORDER = 3
# Steps in one order can still pack by luck. So they run again with ever smaller batches, which only bad luck can end.
_SHRUNK_RUNS, _SHRINKING = 9, 0.015
_RISES_IN_A_CLIMB = 5  # shuffled steps rise about once for each fall
_OTHER_WORK = 2  # times the usual step's events; such a step has an evaluation in it, say
_NEARBY = 0.05  # of a run
_LEVEL_REACH = 8  # steps on either side; more than a proof's worst batches in a row
_SAME_STAGE = 0.1  # of the usual step; batches of one stage differ by less
_TRIES = 24  # to draw a step that may stand in; beside a stage's edge, every second one may
_LEFT_BY_A_STEP = 2  # blocks of one size, such as its batch and its output; more are a pile
_OTHER_NAME = 1 << 42  # for every other epoch, as a block may outlive its own


class PileSteps(NamedTuple):
    """The steps in a row that may stand in for each other, by their ends in the trace."""

    ends: Sequence[int] = ()
    unsteady_ends: Container[int] = ()  # these keep their places
    worst_ends: Container[int] = ()  # these had the trial's worst batches, and not the data's own
    spans_run: bool = False
    draws_at_random: bool = False  # the loop does, so any kind of step may come anywhere
    passes: int = 1  # over the data
    singled_out_ends: Container[int] = ()  # by a test of the run's counts


class PileScale(NamedTuple):
    """What follows the size."""

    size: int  # that was traced
    weight_counts: Container[int] = ()
    has_fixed_total: bool = False  # a smaller size has more turns, so the pile keeps its blocks


class PileEpochs:
    def __init__(
        self, events: list[Event], start: int, steps: PileSteps, following: list[Event], scale: PileScale
    ) -> None:
        """The epoch is from ``start`` on, and ``following`` is the next one's beginning, if there is one."""
        step_ends, unsteady_ends, worst_ends, spans_run, self._draws_at_random, passes, singled_out_ends = steps
        self._events = events
        self._scale = scale
        first, last = (step_ends[0], step_ends[-1]) if step_ends else (start, start)
        self._before = events[:start]
        self._head = events[start:first]
        self._tail = events[last:]
        self._steps = [Step(events[a:b]) for a, b in itertools.pairwise(step_ends)]
        by_end = dict(zip(step_ends[1:], self._steps, strict=True))
        with_worst = {end: step for end, step in by_end.items() if end in worst_ends}
        self._with_own_work = _with_own_work(with_worst, singled_out_ends)
        chosen = set(with_worst.values()) - self._with_own_work
        self._is_steady = [end not in unsteady_ends or step in chosen for end, step in by_end.items()]
        self._steady = list(itertools.compress(self._steps, self._is_steady))
        self._worst = max(self._steady, key=lambda step: step.total, default=None)
        steady_totals = [step.total for step in self._steady]
        self._has_differences = len(set(steady_totals)) > 1
        # Steps that never get lighter follow the run's progress, and no shuffle changes their order.
        only_rises = self._has_differences and steady_totals == sorted(steady_totals)
        own = [step for step in self._steady if step not in chosen]
        self._has_one_order = spans_run and (only_rises or (not self._draws_at_random and _is_sorted(own, passes)))
        # A whole run shows how often its heaviest batch comes. One epoch may have had it by chance.
        heaviest = self._worst.total if self._worst and not spans_run else math.inf
        self._usual = [step for step in own if step.total < heaviest] or self._steady
        self._chosen = {place: step for place, step in enumerate(self._steady) if step in chosen}
        self._spans_run = spans_run
        self._length = len(events) - start
        self._epochs = _EPOCHS if following else 1
        self._born = {block for block, count in events[start:] if count}
        alive = self._born - {block for block, count in events[start:] if not count}
        self._freed_later = {
            offset: block for offset, (block, _) in enumerate(following[: self._length]) if block in alive
        }
        self._made_once = alive - set(self._freed_later.values())  # such as the optimizer's state

    def runs(self) -> Runs:
        in_order = _RUNS_IN_ORDER if self._spans_run and self._has_differences else 0
        shuffled = 0 if self._has_one_order else _RUNS if self._has_differences else _RUNS_OF_EQUAL_STEPS
        shrunk = _SHRUNK_RUNS if self._has_one_order else 0

        def events(size: int, seed: int) -> Iterable[Event]:
            share = 1 - _SHRINKING * max(0, seed + 1 - shuffled - in_order)
            return self._at_size(self.events(seed, is_in_order=seed >= shuffled), size * share)

        return Runs(events, [*range(shuffled, shuffled + in_order + shrunk), *range(shuffled)], less_room=LESS_ROOM)

    def as_traced(self, size: int) -> Iterable[Event]:
        """As a validation at that size would run it."""
        return self._at_size(self._events, size)

    def events(self, seed: int, is_in_order: bool = False) -> Iterator[Event]:
        chance = random.Random(seed)
        born = self._born
        made_once = self._made_once
        freed_later = self._freed_later
        yield from itertools.chain(self._before, self._drawn(seed, chance, 0, is_in_order))
        for epoch in range(1, self._epochs):
            own, previous = (_OTHER_NAME, 0) if epoch % 2 else (0, _OTHER_NAME)
            for offset, (block, count) in enumerate(self._drawn(seed, chance, epoch, is_in_order)):
                if offset in freed_later:
                    yield freed_later[offset] + previous, 0
                if block in born and block not in made_once:
                    yield block + own, count

    def _at_size(self, events: Iterable[Event], size: float) -> Iterable[Event]:
        traced = self._scale.size
        if size == traced:
            return events
        scaled = {count: max(1, int(count * size // traced)) for count in self._batch_counts}
        return ((block, scaled.get(count, count)) for block, count in events)

    @cached_property
    def _batch_counts(self) -> set[int]:
        """The byte counts that the size divides, and those of blocks that come and go in only some of the steps."""
        scale = self._scale
        found = {count for _, count in self._events if count and count % scale.size == 0}
        steps_with = Counter(count for step in self._steady for count in step.passing_counts)
        found |= {count for count, steps in steps_with.items() if steps < len(self._steady)}
        if scale.has_fixed_total:
            found -= self._pile_counts()
        return {count for count in found if count not in scale.weight_counts}

    def _pile_counts(self) -> set[int]:
        """Of the blocks that outlive the last step that is like the others, and of their join."""
        kept = [count for _, count in reaching_outside([e for step in self._steps for e in step.events]) if count]
        counts = {count for count, blocks in Counter(kept).items() if blocks > _LEFT_BY_A_STEP}
        pile_bytes = sum(count for count in kept if count in counts)
        return counts | {count for _, count in self._tail if count >= pile_bytes > 0}

    def _drawn(self, seed: int, chance: random.Random, epoch: int, is_in_order: bool) -> Iterator[Event]:
        """A trial has the worst batch again and again. In three runs of four it comes once, as an outlier would."""
        is_rare = self._has_differences and seed % 4 < 3 and not is_in_order
        drawn = self._resampled(self._usual if is_rare or is_in_order else self._steady, chance, is_in_order)
        # The trial's first worst batch leaves blocks in which a pile packs too well.
        head = reaching_outside(self._head) if self._spans_run and (is_rare or is_in_order) else self._head
        if is_rare and self._worst:
            # In the last epoch it meets the whole pile.
            drawn[-1 if epoch == self._epochs - 1 else chance.randrange(len(drawn))] = self._worst
        if is_rare and self._worst and self._spans_run:
            place = chance.randrange(len(drawn))
            earlier = [step for at, step in self._chosen.items() if at <= place]
            drawn[place] = earlier[-1] if earlier else next(iter(self._chosen.values()), self._worst)
        others = iter(drawn)
        steps = zip(self._steps, self._is_steady, strict=True)
        chosen = set(self._chosen.values())
        middle = (
            next(others).in_place_of(step, step in chosen) if is_steady else step.events for step, is_steady in steps
        )
        return itertools.chain(head, *middle, self._tail)

    def _resampled(self, steps: list["Step"], chance: random.Random, keeps_own: bool) -> list["Step"]:
        """Over a whole run, each is drawn from its own part of it, since steps may grow as the run goes on."""
        count = len(self._steady)
        if not self._spans_run:
            return chance.choices(steps, k=count)
        allowed = set(steps) - self._with_own_work
        reach = math.ceil(_NEARBY * count)

        def is_same_work(place: int, other: int) -> bool:
            """Work that the program does by its count, such as an evaluation, comes at no other step."""
            own = self._steady[place]
            is_moved = self._draws_at_random or own not in allowed
            return is_moved or len(own.events) == len(self._steady[other].events)

        def stand_in(place: int) -> Step:
            if self._steady[place] in self._with_own_work or (keeps_own and self._steady[place] in allowed):
                return self._steady[place]
            level = self._levels[place]
            for _ in range(_TRIES):
                other = chance.randint(max(0, place - reach), min(count - 1, place + reach))
                # A sudden change stays sudden: the blocks of a gradual one would pack better.
                is_same_stage = abs(self._levels[other].usual - level.usual) <= level.leeway
                if is_same_stage and self._steady[other] in allowed and is_same_work(place, other):
                    return self._steady[other]
            return nearest_allowed(place)

        def nearest_allowed(place: int) -> Step:
            """A worst batch that stayed by chance would leave large blocks, in which the pile packs too well."""
            near = (other for away in range(reach) for other in (place + away, place - away) if 0 <= other < count)
            return self._steady[next((other for other in near if self._steady[other] in allowed), place)]

        return [stand_in(place) for place in range(count)]

    @cached_property
    def _levels(self) -> list["Level"]:
        totals = [step.total for step in self._steady]
        return [Level.of(totals[max(0, at - _LEVEL_REACH) : at + _LEVEL_REACH + 1]) for at in range(len(totals))]


class Level(NamedTuple):
    """What the steps around one take."""

    usual: int  # a median keeps the edge of a stage, and passes over outliers
    leeway: float  # steps from further off would make a rising run more uneven than its batches do

    @classmethod
    def of(cls, totals: list[int]) -> "Level":
        ordered = sorted(totals)
        low, usual, high = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
        return cls(usual, min(_SAME_STAGE * usual, (high - low) / 2))


def _with_own_work(with_worst: dict[int, "Step"], singled_out_ends: Container[int]) -> set["Step"]:
    """Of the steps that had a worst batch, those that are heavier still through work that comes by the count."""
    found = set()
    plain_total = math.inf
    for end, step in with_worst.items():
        if end in singled_out_ends and step.total > (1 + _SAME_STAGE) * plain_total:
            found.add(step)
        else:
            plain_total = step.total
    return found


def _is_sorted(steps: list["Step"], passes: int) -> bool:
    """Whether they go one way, and turn back only as a pass begins. Groups that are each sorted come in any order."""
    usual_events = statistics.median([len(step.events) for step in steps] or [0])
    totals = [step.total for step in steps if len(step.events) <= _OTHER_WORK * usual_events]
    return _climbs_in_each_pass(totals, passes) or _climbs_in_each_pass([-total for total in totals], passes)


def _climbs_in_each_pass(totals: list[int], passes: int) -> bool:
    falls = [at for at in range(1, len(totals)) if totals[at] < totals[at - 1]]
    rises = sum(before < after for before, after in itertools.pairwise(totals))
    # After an outlier, which could come anywhere, the steps only fall back to where they were.
    begin_again = all(
        totals[end] < statistics.median(totals[start:end]) for start, end in itertools.pairwise([0, *falls])
    )
    are_few = len(falls) <= 2 * passes  # a short batch can make one more
    return begin_again and are_few and rises >= _RISES_IN_A_CLIMB * (len(falls) + 1)


class Step:
    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.total = sum(count for _, count in events)
        crossing = reaching_outside(events)
        self.names = [block for block, count in crossing if count], [block for block, count in crossing if not count]
        self.form = tuple(map(len, self.names))

    @cached_property
    def passing_counts(self) -> set[int]:
        """Of the blocks that come and go within it."""
        return {count for block, count in self.events if count and block not in self.names[0]}

    def in_place_of(self, other: "Step", must_go: bool) -> list[Event]:
        """It leaves and frees the blocks that the other did. If it has not as many, the other stays, or just those."""
        if other is self:
            return other.events
        if other.form == self.form:
            names = dict(zip(itertools.chain(*self.names), itertools.chain(*other.names), strict=True))
            return [(names.get(block, block), count) for block, count in self.events]
        if not must_go:
            return other.events
        crossing = set(itertools.chain(*self.names))
        return [*(event for event in self.events if event[0] not in crossing), *reaching_outside(other.events)]

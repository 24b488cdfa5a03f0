"""A fast-forwarded run's loops. A pass goes through one once, and a turn lasts from one item to the next."""

from __future__ import annotations

import math
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from batchfit.recording.costs import Costs, Height, Spread
from batchfit.recording.input_rows import InputRows
from batchfit.recording.learned import Draw, Mark, Pile, Position
from batchfit.recording.novelty import Novelty
from batchfit.recording.piles import PassLevels
from batchfit.recording.ramps import Climbs, Ramp

# What a loader serves. From 0 up, it is one of the worst batches.
SMALL, ORDINARY = -2, -1
SMALL_SIZE = 2  # the least that BatchNorm takes
WHOLE_RUN = sys.maxsize  # as the turns for which a pile is built: those of every pass
MOST_KEEPS = 100  # turns that a trial goes to because each keeps memory; it only reckons with further ones
SCOUT_RUSH = 5  # turns of each pass that the scout cuts short; they show whether memory piles up
_LEAST_SHARE = 0.09  # of a pass; the scout stops at no earlier one


class Count(NamedTuple):
    """One of the program's own: of steps, say, or of samples."""

    value: float
    rate: float  # for each turn


class Target(NamedTuple):
    """The value of a count at which the program does something else."""

    name: str
    value: float
    ends_loop: bool = False


class Keep(NamedTuple):
    """A turn that a test in the program singles out, and that left memory behind, such as a copy of the weights."""

    real_turns: int
    bytes: int
    level: int


@dataclass(eq=False)
class Loop:
    """Made when the run first enters it, and kept through all its passes.

    A loader is anything that hands out batches, which can then be chosen. A range is any loop that makes its own, a
    ``while`` too.
    """

    name: str  # the same in every trial
    where: str
    is_range: bool
    has_no_length: bool = False  # of its own, as a ``while`` has none; its tests may show where it ends
    batch_size: int | None = None
    first_batch_size: int | None = None
    is_under_budget: bool = False  # no input has a row for each unit of the size, so costs need not follow that
    can_lighten: bool = False
    worst_count: int = 0
    surveyed_at: int = 0  # the turn in which ready-made batches first gave their worst
    works: bool = False  # a model has run between two of its items
    trains: bool = False
    keeps_batches: bool = False  # the program does, and may use them again
    holds_graphs: bool = False  # a backward pass goes through several of its turns, as when their losses are summed
    lag: int = 0  # items that are taken ahead of the work on them
    turns_per_step: int = 1
    turns: int = 0
    skipped_turns: int = 0
    full_turns: int = 0
    furthest_index: int = -1
    full_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))  # of its latest full turns
    passes: list[PassLevels] = field(default_factory=list)
    skipped_passes: int = 0  # by a loop around it
    has_unopened_passes: bool = False  # its driver has jumped past the end of one
    current: Pass | None = None
    inner: set[Loop] = field(default_factory=set)  # the loops that its turns go through
    driver: Loop | None = None  # a range that takes one of its batches in each turn
    leader: Loop | None = None  # a loader that it is zipped with
    repeats_data: bool = False  # a pass has had the same data as the one before
    was_lightened: bool = False
    was_cut: bool = False
    has_had_short_batch: bool = False
    counts: dict[str, Count] = field(default_factory=dict)  # those that move with its turns
    furthest_counts: dict[str, float] = field(default_factory=dict)
    is_being_read: bool = False  # the next steps show their rates, or what a branch has done, so none is left out
    targets: list[Target] = field(default_factory=list)
    hides_data: bool = False  # its samples vary and cannot be chosen, so only running every turn shows the worst
    draws_samples: bool = False  # from such data, and then not even that does
    reads_on_through: str = ""  # the name of a file or a generator that no jump moves on, and that was not surveyed
    costs: dict[bool, Costs] = field(default_factory=dict)  # by whether the batches were full
    spread: Spread | None = None  # of those that were not
    ramp: Ramp = field(default_factory=Ramp)
    climbs: Climbs = field(default_factory=Climbs)
    generators: set[str] = field(default_factory=set)  # that it draws from
    draws: dict[str, Draw] = field(default_factory=dict)  # of its costliest turns
    draws_left: list[Draw] = field(default_factory=list)  # to be made again, each with the worst batch
    tries: int = 0  # of the first of them
    forced: list[Draw] = field(default_factory=list)  # the turns that sought the bound of its cost
    fills_until: int | None = None  # the index up to which it builds its pile, once that is decided
    has_filled: bool = False
    full_turn_ends: list[int] = field(default_factory=list)  # in the trace, of the first pass that piles up
    worst_turn_ends: set[int] = field(default_factory=set)  # of its piling turns whose batch the trial chose
    last_turn_end: int | None = None  # of that pass, whose batch may be the short one
    traced_from: int = 0  # where that pass begins
    traced_until: int | None = None  # where the next pass begins
    traced_turns: int | None = None  # the full ones until then
    # A proof is an ordinary step, each worst batch, and another ordinary step.
    worst_left: list[int] = field(default_factory=list)
    ordinary_left: int = 0
    # Memory that has come to stay calls for a new proof.
    proved_levels: dict[bool, int] = field(default_factory=dict)
    level_proofs: int = 0
    keeps: list[Keep] = field(default_factory=list)
    holder: str | None = None  # of its pile, once it has been looked for
    lowest_level: int | None = None  # between two full turns
    usual_rise_bytes: int = 0  # between steps, before anything has piled up

    @property
    def is_proving(self) -> bool:
        return bool(self.worst_left or self.ordinary_left or self.draws_left)

    @property
    def is_replaying(self) -> bool:
        """Whether its next turn makes a draw again. The proof in hand comes first."""
        return bool(self.draws_left and self.works and (self.tries or not (self.worst_left or self.ordinary_left)))

    @property
    def shows_data_only_in_turns(self) -> bool:
        return self.hides_data or bool(self.reads_on_through)

    @property
    def is_over_data_loader(self) -> bool:
        """Its name then describes the loader too."""
        return self.name != self.where

    @property
    def is_part_of_driver(self) -> bool:
        """As the range inside a generator is: its turns, their costs and their draws are its driver's."""
        return self.is_range and self.driver is not None

    @property
    def has_several_loaders(self) -> bool:
        """That its steps train on, as when each draws a task."""
        return sum(inner.driver is self and inner.trains and not inner.is_range for inner in self.inner) > 1

    @property
    def fills_run(self) -> bool:
        return self.fills_until == WHOLE_RUN

    @property
    def real_turns(self) -> int:
        return self.turns + self.skipped_turns

    @property
    def real_pass_number(self) -> int:
        return len(self.passes) - 1 + self.skipped_passes

    @property
    def has_worst_batches(self) -> bool:
        """For its own turns. Those of an evaluation inside it explain nothing of what its training steps cost."""
        feeding = (inner for inner in self.inner if inner.trains or not self.trains)
        return any(loop.worst_count for loop in (self, *feeding))

    @property
    def steps(self) -> int:
        return self.turns // self.turns_per_step

    @property
    def open_pass(self) -> Pass | None:
        return self.current if self.current and self.current.is_open else None

    def is_counted(self, at: Position) -> bool:
        """What comes at the start or the end of a pass follows the epochs, and no walk brings it nearer."""
        return not at.at_end and at.index > self.lag + (2 * SCOUT_RUSH if at.pass_number else 1)

    def goes_with(self, other: Loop) -> bool:
        return self.leader is other or other.leader is self

    def turns_until(self, target: Target) -> float:
        count = self.counts.get(target.name)
        return (target.value - count.value) / count.rate if count and not math.isnan(count.value) else math.inf

    def turns_until_ends(self) -> list[float]:
        """Infinite for an end whose count does not move with this loop."""
        return [self.turns_until(target) for target in self.targets if target.ends_loop]

    def prove(self) -> None:
        self.worst_left = list(range(max(1, self.worst_count)))

    def draw_again(self) -> None:
        """The costliest comes first, since further proofs can use up the turns that are left."""
        self.draws_left = sorted(self.draws.values(), key=lambda draw: -draw.cost)

    def count(self, kind: int) -> None:
        self.turns += 1
        if kind != SMALL:
            self.full_turns += 1
        if kind >= 0:
            self.worst_left = self.worst_left[1:]
            self.ordinary_left = self.lag + self.turns_per_step
        elif kind == ORDINARY:
            self.ordinary_left = max(0, self.ordinary_left - 1)


@dataclass(eq=False)
class Pass:
    """Open from the call of ``iter`` until the loop is exhausted, or the run lets go of it."""

    loop: Loop
    levels: PassLevels
    length: int | None
    first_work: int = 0  # the run's count of work as it began
    index: int = -1  # of the latest item
    kinds: deque[int] = field(default_factory=lambda: deque(maxlen=1024))
    passed_over: int = 0  # items that its driver would have taken in the turns that were left out
    idle: int = 0  # items in a row with no work between them
    works: bool = False
    is_open: bool = True
    at_end: bool = False  # its last item is out
    was_exhausted: bool = False
    has_full_turn: bool = False
    open_turns: int = 0  # the latest ones, whose graphs await their backward pass
    latest_cost: float | None = None  # of a turn that does not train
    is_rising: bool = False  # that one cost more than the one before
    has_closed: bool = False  # its last steps have been given their proof
    furthest_before: dict[str, float] = field(default_factory=dict)  # the loop's counts, in earlier passes
    weights: deque[int | None] = field(default_factory=lambda: deque(maxlen=1024))  # of its batches
    # Of the turn in hand:
    height: Height = field(default_factory=Height)
    input_elements: int = 0
    has_other_batches: bool = False
    other_loaders: set[Loop] = field(default_factory=set)  # that served them
    has_opened_loader: bool = False  # one of those began its pass
    is_at_mark: bool = False
    is_singled_out: bool = False  # by a test of the loop's counts
    is_rare_by_count: bool = False  # by one that seldom does
    is_replaying: bool = False
    marked: list[str] = field(default_factory=list)
    replayed: Draw | None = None
    # As the latest item went out:
    work: int = 0
    optimizer_steps: int = 0
    backward_passes: int = 0
    novelties: int = 0
    seconds: float = 0.0
    level: int | None = None
    index_at_step: int | None = None
    landed_at: int = 0
    data_ended_at: int | None = None  # the latest turn in which a loader that it takes from ran out

    @property
    def number(self) -> int:
        return self.levels.number

    @property
    def seeks_bound(self) -> bool:
        return bool(self.replayed and self.replayed.seeks_bound)

    @property
    def turns_left(self) -> float:
        return (self.length or math.inf) - self.index - 1

    @property
    def real_turns_left(self) -> float:
        return self.turns_left - self.passed_over

    @property
    def turns_to_come(self) -> float:
        """A count of steps can end the run in the middle of a pass."""
        return min([self.turns_left, *(end for end in self.loop.turns_until_ends() if end > 0)])

    @property
    def is_fed(self) -> bool:
        """Whether the turn's data is that of another loop. One that only evaluates feeds no training."""
        loop = self.loop
        others = self.other_loaders | {inner for inner in loop.inner if inner.worst_count}
        may_train = (other.trains or not other.works for other in others | loop.inner)
        return bool(others) and (not loop.trains or any(may_train))

    def takes_from(self, other: Pass) -> int:
        """The items in each turn, of a loader's pass that it drives, itself or through a loop over micro-batches."""
        driver = other.loop.driver
        if other.loop.is_range or not (driver and driver.current):
            return 0
        if driver is self.loop:
            return 1
        spans_turns = other.first_work < self.work
        return (driver.current.length or 1) if driver in self.loop.inner and spans_turns else 0

    def latest(self, count: int) -> list[int]:
        return [self.kinds[-back] for back in range(1, min(count, len(self.kinds)) + 1)]

    @property
    def is_full(self) -> bool:
        """Whichever of the batches taken ahead the run is working on."""
        return SMALL not in self.latest(self.loop.lag + 1)

    def position(self) -> Position:
        loop = self.loop
        counts = tuple((name, count.value) for name, count in loop.counts.items())
        at_end = self.at_end or not self.is_open
        share = self.index / self.length if self.length and counts and loop.skipped_turns and not at_end else 0.0
        return Position(self.number, self.index, loop.turns, at_end, loop.real_turns, counts, share)

    def distances_to(self, at: Position) -> list[int]:
        """The turns until each count stands as it did there. One that starts anew in each pass leads there once."""
        is_its_pass = at.pass_number == self.number
        new = (
            Target(name, value)
            for name, value in (() if at.at_end and not self.loop.is_range else at.counts)
            if is_its_pass or value > self.furthest_before.get(name, -math.inf)
        )
        distances = [math.floor(turns + 1e-6) for turns in map(self.loop.turns_until, new) if math.isfinite(turns)]
        # A schedule may go by the share of the run, which has fewer steps with larger batches.
        if is_its_pass and self.length and at.index >= self.length and at.share >= _LEAST_SHARE:
            distances.append(round(at.share * self.length) - self.index - 1)
        return distances


@dataclass
class Course:
    """Where a fast-forwarded run has been. It stays empty in a short trial, which is the trial's own loop."""

    loops: dict[str, Loop] = field(default_factory=dict)
    novelty: Novelty = field(default_factory=Novelty)
    rows: InputRows = field(default_factory=InputRows)
    piles: dict[str, Pile] = field(default_factory=dict)  # by loop: those handed on, and those that this trial found
    unrolled: set[str] = field(default_factory=set)  # loops inside a forward pass, as over a sequence; they run whole
    loader: Pass | None = None  # the latest to serve a batch
    altered: dict[str, None] = field(default_factory=dict)  # the loops that were lightened or cut, the latest last
    reached_end: bool = False
    records: int = 0  # turns that cost more than any before
    keeps: int = 0  # turns that kept memory, and after which the trial goes to the next like them
    step_costs: dict[tuple[str, bool], float] = field(default_factory=dict)  # by loop and fullness, the latest last
    lacked_time: bool = False  # for steps that the program may single out
    held_numbers: set[int] = field(default_factory=set)  # in its variables, such as an interval that it worked out
    # From the program's text:
    named_numbers: frozenset[int] = frozenset()
    light_lines: set[str] = field(default_factory=set)  # of the marked ones, those that make no tensor
    has_waiting_branch: bool = False  # one that runs a model, beside a line that runs at every step

    @property
    def is_full(self) -> bool:
        return self.loader is None or self.loader.is_full

    @property
    def novelties_in_code(self) -> int:
        return self.novelty.count - sum(loop.level_proofs for loop in self.loops.values())

    @property
    def working_loops(self) -> list[Loop]:
        return [loop for loop in self.loops.values() if loop.works]

    @property
    def main_loop(self) -> Loop | None:
        innermost = [loop for loop in self.working_loops if not loop.inner]
        return max(innermost, key=lambda loop: (loop.trains, loop.turns), default=None)

    def open_passes(self) -> list[Pass]:
        return [run for loop in self.loops.values() if (run := loop.current) and run.is_open]

    def piles_up(self, run: Pass) -> bool:
        pile = self.piles.get(run.loop.name)
        return pile is not None and run.number >= pile.first_pass

    def awaited_in(self, loop: Loop) -> list[tuple[Mark, Position]]:
        marks = self.novelty.awaited.values()
        return [(mark, mark.positions[loop.name]) for mark in marks if loop.name in mark.positions]

    def positions(self) -> dict[str, Position]:
        passes = [loop.current for loop in self.loops.values()]
        return {run.loop.name: run.position() for run in passes if run and run.index >= 0}

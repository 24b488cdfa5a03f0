"""A fast-forwarded run's loops. A pass goes through one once, and a turn lasts from one item to the next."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from batchfit.recording.learned import Mark, Pile, Position
from batchfit.recording.novelty import Novelty
from batchfit.recording.piles import PassLevels

# What a loader serves. From 0 up, it is one of the worst batches.
SMALL, ORDINARY = -2, -1
SMALL_SIZE = 2  # the least that BatchNorm takes
SCOUT_RUSH = 5  # turns of each pass that the scout cuts short; they show whether memory piles up


@dataclass(eq=False)
class Loop:
    """Made when the run first takes from a loader or a ``range`` at some line, and kept through all its passes."""

    name: str  # the same in every trial
    where: str
    is_range: bool
    batch_size: int | None = None
    can_lighten: bool = False
    worst_count: int = 0
    works: bool = False  # a model has run between two of its items
    trains: bool = False
    lag: int = 0  # items that are taken ahead of the work on them
    turns_per_step: int = 1
    turns: int = 0
    full_turns: int = 0
    furthest_index: int = -1
    full_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))  # of its latest full turns
    passes: list[PassLevels] = field(default_factory=list)
    skipped_passes: int = 0  # by a loop around it
    current: Pass | None = None
    inner: set[Loop] = field(default_factory=set)  # the loops that its turns go through
    driver: Loop | None = None  # a range that takes one of its batches in each turn
    leader: Loop | None = None  # a loader that it is zipped with
    was_lightened: bool = False
    was_cut: bool = False
    has_had_short_batch: bool = False
    widths: dict[str, set[float]] = field(default_factory=dict)  # of a range's inputs, by call
    fills_until: int | None = None  # the index up to which it builds its pile, once that is decided
    has_filled: bool = False
    full_turn_ends: list[int] = field(default_factory=list)  # in the trace, of the first pass that piles up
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
    holder: str | None = None  # of its pile, once it has been looked for
    lowest_level: int | None = None  # between two full turns
    usual_rise_bytes: int = 0  # between steps, before anything has piled up

    @property
    def is_proving(self) -> bool:
        return bool(self.worst_left or self.ordinary_left)

    @property
    def widths_vary(self) -> bool:
        return any(len(seen) > 2 for seen in self.widths.values())

    @property
    def steps(self) -> int:
        return self.turns // self.turns_per_step

    @property
    def open_pass(self) -> Pass | None:
        return self.current if self.current and self.current.is_open else None

    def is_counted(self, at: Position) -> bool:
        """What comes at the start or the end of a pass follows the epochs, and no walk brings it nearer."""
        return not at.at_end and at.index > self.lag + (2 * SCOUT_RUSH if at.pass_number else 1)

    def prove(self) -> None:
        self.worst_left = list(range(max(1, self.worst_count)))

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
    index: int = -1  # of the latest item
    kinds: deque[int] = field(default_factory=lambda: deque(maxlen=1024))
    idle: int = 0  # items in a row with no work between them
    works: bool = False
    is_open: bool = True
    at_end: bool = False  # its last item is out
    was_exhausted: bool = False
    has_full_turn: bool = False
    # As the latest item went out:
    work: int = 0
    optimizer_steps: int = 0
    backward_passes: int = 0
    novelties: int = 0
    seconds: float = 0.0
    level: int | None = None
    index_at_step: int | None = None
    landed_at: int = 0

    @property
    def number(self) -> int:
        return self.levels.number

    def latest(self, count: int) -> list[int]:
        return [self.kinds[-back] for back in range(1, min(count, len(self.kinds)) + 1)]

    @property
    def is_full(self) -> bool:
        """Whichever of the batches taken ahead the run is working on."""
        return SMALL not in self.latest(self.loop.lag + 1)

    def position(self) -> Position:
        return Position(self.number, self.index, self.loop.turns, self.at_end or not self.is_open)


@dataclass
class Course:
    """Where a fast-forwarded run has been. It stays empty in a short trial, which is the trial's own loop."""

    loops: dict[str, Loop] = field(default_factory=dict)
    novelty: Novelty = field(default_factory=Novelty)
    piles: dict[str, Pile] = field(default_factory=dict)  # by loop: those handed on, and those that this trial found
    loader: Pass | None = None  # the latest to serve a batch
    altered: dict[str, None] = field(default_factory=dict)  # the loops that were lightened or cut, the latest last
    reached_end: bool = False
    # From the program's text:
    named_numbers: frozenset[int] = frozenset()
    intervals: dict[str, int] = field(default_factory=dict)  # such as ``eval_steps``
    has_waiting_branch: bool = False  # one that runs a model, beside a line that runs at every step

    @property
    def is_full(self) -> bool:
        return self.loader is None or self.loader.is_full

    @property
    def working_loops(self) -> list[Loop]:
        return [loop for loop in self.loops.values() if loop.works]

    @property
    def main_loop(self) -> Loop | None:
        innermost = [loop for loop in self.working_loops if not loop.inner]
        return max(innermost, key=lambda loop: (loop.trains, loop.turns), default=None)

    def piles_up(self, run: Pass) -> bool:
        pile = self.piles.get(run.loop.name)
        return pile is not None and run.number >= pile.first_pass

    def awaited_in(self, loop: Loop) -> list[tuple[Mark, Position]]:
        marks = self.novelty.awaited.values()
        return [(mark, mark.positions[loop.name]) for mark in marks if loop.name in mark.positions]

    def positions(self) -> dict[str, Position]:
        passes = [loop.current for loop in self.loops.values()]
        return {run.loop.name: run.position() for run in passes if run and run.index >= 0}

"""What the trials of a fast-forwarded run hand on to later ones."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchfit.recording.costs import Spread

States = dict[str, Any]  # of random generators, by name


class Draw(NamedTuple):
    """What makes a turn draw the same numbers again."""

    states: States
    cost: float
    seeks_bound: bool = False  # it is no fair draw, and counts only if it shows how far a random cost can go
    is_rare_by_count: bool = False  # its turn was, so the cost may not be the draw's doing


@dataclass(frozen=True)
class Position:
    """Where one loop stood. Which of these counts an event follows is unknown, so later trials try each."""

    pass_number: int
    index: int  # in the pass
    turns: int  # over all passes
    at_end: bool
    real_turns: int = 0  # with those that were left out
    counts: tuple[tuple[str, float], ...] = ()  # the program's own, as the turn began
    share: float = 0.0  # of its pass, where a jump led there


@dataclass(frozen=True)
class Mark:
    """Where a trial met something for the first time, or larger than before."""

    magnitude: float
    positions: dict[str, Position]  # by loop
    steps: int  # of optimizers
    where: str  # in the user's code; empty if it only calls for a look, and is no gap when it does not recur
    # The loop, what that turn cost beyond a usual one, and at which size. None if it could not be told.
    excess: tuple[str, float, int] | None = None


@dataclass(frozen=True)
class Pile:
    """How a loop keeps memory from its turns."""

    first_pass: int
    span: int | None  # the turns after which it stops growing, if it does
    outlives_pass: bool
    grows_over_run: bool
    holder: str = ""


@dataclass
class Learned:
    """What trials hand on to later ones. Keys are loops' names, except for marks."""

    device: str | None = None  # "cuda", or "cuda:1" if the user chose one
    reached_end: bool = False
    has_grown: bool = False  # some later step cost more than the first ones
    lacked_time: bool = False  # the scout, for steps that the program may single out
    compiles: bool = False
    has_optimizer: bool = False
    cached_bytes: int = 0  # what a cache by shape may come to; only some trials have the batches to show it
    main_loader: str = ""  # as ``describe_loader`` gives it
    marks: dict[str, Mark] = field(default_factory=dict)
    widths: dict[str, float] = field(default_factory=dict)  # of inputs, in the latest trial that fitted after the scout
    # Far wider inputs that a later one met. Unlike a scout's marks, they are known to lie in a real run.
    surprises: dict[str, Mark] = field(default_factory=dict)
    piles: dict[str, Pile] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)
    draws: dict[str, dict[str, Draw]] = field(default_factory=dict)  # by what each brought about
    passes: dict[str, int] = field(default_factory=dict)  # in the whole run, if it is counted in passes
    lengths: dict[str, int] = field(default_factory=dict)  # of a range's longest pass, at the scout's size
    scans: dict[str, bytes] = field(default_factory=dict)
    alike_batches: set[str] = field(default_factory=set)  # ready-made ones, which need not be read again
    too_many_batches: set[str] = field(default_factory=set)  # to be read to their end
    opens_briefly: set[str] = field(default_factory=set)  # evaluations whose first pass the program cuts short
    walked_briefly: set[str] = field(default_factory=set)  # by the scout, as the real run seemed short
    unrolled: set[str] = field(default_factory=set)
    holding_graphs: set[str] = field(default_factory=set)
    never_cut: set[str] = field(default_factory=set)
    never_lightened: set[str] = field(default_factory=set)
    keeps_every_file: bool = False  # as it may need each checkpoint's own values

    def add(self, other: "Learned") -> None:
        self.device = self.device or other.device
        self.reached_end |= other.reached_end
        self.has_grown |= other.has_grown
        self.lacked_time |= other.lacked_time
        self.spreads = other.spreads | self.spreads
        self.draws |= other.draws
        self.compiles |= other.compiles
        self.has_optimizer |= other.has_optimizer
        self.cached_bytes = max(self.cached_bytes, other.cached_bytes)
        self.main_loader = self.main_loader or other.main_loader
        self.marks |= other.marks
        self.widths |= other.widths
        self.add_from_failure(other)
        self.piles = other.piles | self.piles
        self.passes = other.passes | self.passes
        self.lengths = other.lengths | self.lengths
        self.alike_batches |= other.alike_batches
        self.too_many_batches |= other.too_many_batches
        self.opens_briefly |= other.opens_briefly
        self.walked_briefly |= other.walked_briefly
        self.unrolled |= other.unrolled
        self.holding_graphs |= other.holding_graphs
        self.never_cut |= other.never_cut
        self.never_lightened |= other.never_lightened

    def add_from_failure(self, other: "Learned") -> None:
        """All that is learned from a trial that ran out of memory."""
        self.scans |= other.scans
        self.surprises |= other.surprises
        for key, mark in other.surprises.items():
            if key not in self.marks or mark.magnitude > self.marks[key].magnitude:
                self.marks[key] = mark

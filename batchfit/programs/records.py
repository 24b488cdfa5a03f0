"""What the caller and the processes of a program's trial tell each other."""

from dataclasses import dataclass, field

from batchfit.core.requests import CallerState, DataFacts, TrialReply, TrialRequest
from batchfit.core.settings import Settings

Line = tuple[str, int]  # a file, and a line in it


@dataclass(frozen=True)
class Position:
    """Where one loop stood. Which of these counts an event follows is unknown, so later trials try each."""

    pass_number: int
    index: int  # in the pass
    turns: int  # over all passes
    at_end: bool


@dataclass(frozen=True)
class Mark:
    """Where a trial met something for the first time, or larger than before."""

    magnitude: float
    positions: dict[str, Position]  # by loop
    steps: int  # of optimizers
    where: str  # in the user's code; empty if it only calls for a look, and is no gap when it does not recur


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
    """What trials hand on to later ones. Keys are loops' names, except in ``marks``."""

    device: str | None = None  # "cuda", or "cuda:1" if the user chose one
    reached_end: bool = False
    scouted_steps: int = 0
    compiles: bool = False
    has_optimizer: bool = False
    main_loader: str = ""  # as ``describe_loader`` gives it
    marks: dict[str, Mark] = field(default_factory=dict)
    piles: dict[str, Pile] = field(default_factory=dict)
    passes: dict[str, int] = field(default_factory=dict)  # in the whole run, if it is counted in passes
    scans: dict[str, bytes] = field(default_factory=dict)
    opens_briefly: set[str] = field(default_factory=set)  # evaluations whose first pass the program cuts short
    never_cut: set[str] = field(default_factory=set)
    never_lightened: set[str] = field(default_factory=set)
    keeps_every_file: bool = False  # as it may need each checkpoint's own values

    def add(self, other: "Learned") -> None:
        self.device = self.device or other.device
        self.reached_end |= other.reached_end
        self.scouted_steps = self.scouted_steps or other.scouted_steps
        self.compiles |= other.compiles
        self.has_optimizer |= other.has_optimizer
        self.main_loader = self.main_loader or other.main_loader
        self.marks |= other.marks
        self.piles = other.piles | self.piles
        self.passes = other.passes | self.passes
        self.scans |= other.scans
        self.opens_briefly |= other.opens_briefly
        self.never_cut |= other.never_cut
        self.never_lightened |= other.never_lightened


@dataclass(frozen=True)
class Order:
    request: TrialRequest
    settings: Settings
    seconds: float  # from the first step on
    may_extend: bool  # if the real run looks long
    scouts: bool
    learned: Learned
    caller: CallerState


@dataclass(frozen=True)
class Inputs:
    """What a program's answer depends on, besides its command and its device."""

    files: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()  # that it listed
    libraries: frozenset[str] = frozenset()  # folders of installed packages


@dataclass(frozen=True)
class Report:
    """One process's account of a trial."""

    rank: int
    world_size: int
    reply: TrialReply
    has_worked: bool
    facts: DataFacts = field(default_factory=DataFacts)
    learned: Learned = field(default_factory=Learned)
    device: str = ""
    epochs: int = 0
    steps: int = 0
    full_size_steps: int = 0
    was_stopped: bool = False
    unproved: tuple[str, ...] = ()  # what ran only with small batches, or only in earlier trials
    is_surprised: bool = False  # some of that is new, so another run can prove it
    shapes: tuple[int, ...] = ()  # all that shows the batch size
    altered: tuple[str, ...] = ()  # the loops that got small batches or were cut, the latest last
    lightened_last: str | None = None  # the loop whose small batch was the last one served
    lines: frozenset[Line] = frozenset()
    model_lines: frozenset[Line] = frozenset()
    inputs: Inputs = field(default_factory=Inputs)
    prepared: tuple[float, float] = (0.0, 0.0)  # the seconds spent before the first step, and its ``time.time``
    stopped_at: str = ""  # the line at which protection ended it, if code after that could use the device

"""One trial, as the recorder saw it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from batchfit.core.coupling import Meetings
from batchfit.core.heap import HeapReading
from batchfit.core.records import MemoryUse, Phase
from batchfit.core.requests import DataFacts, TrialRequest
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.recording.allocations import Allocations
from batchfit.recording.costs import Spread
from batchfit.recording.learned import Learned
from batchfit.recording.loops import Course, Loop
from batchfit.recording.queues import Queues
from batchfit.recording.stretches import Stretches

SMALL_BATCHES = ", small batches"  # in the name of a phase that ran on them
WITHOUT_GRADIENTS = f"{Phase.FORWARD} without gradients"


@dataclass(frozen=True)
class StepEnd:
    tensor_bytes: int
    batch_bytes: int = 0
    # Since the trial began:
    peak_bytes: int = 0
    retries: int = 0
    compilations: int = 0
    training_compilations: int = 0


@dataclass
class DeviceRecord:
    """The device's figures. One that its backend cannot give is None."""

    name: str = ""  # empty until the run has shown its device
    is_host: bool = False
    baseline_bytes: int | None = None
    budget_bytes: int | None = None  # what the real run has; the least that this trial has seen
    cap_bytes: int | None = None
    growth_noise_bytes: int = 0  # less growth in a step is no growth
    pile_noise_bytes: int = 0  # and less in a turn is no pile
    # Read as the trial ends:
    overshoot_bytes: int = 0
    unused_bytes: int = 0
    extra_context_bytes: int = 0
    callers_bytes: int = 0
    others_bytes: int = 0
    refusals: int = 0


@dataclass
class Notes:
    """What whoever serves the batches knows, and no watching would show."""

    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # as in a reply
    stretch: float = 1.0
    remedy: str = ""  # for the error, should the trial fail
    lean_loop: bool = False  # a frugal loop stands in for the user's
    kept_output_bytes: int = 0  # by an ordinary one
    real_steps: int | None = None  # in the whole run, if that is known
    evaluates_mid_epoch: bool = False  # and so while training's queues are full
    inferred_step: bool = False
    facts: DataFacts = field(default_factory=DataFacts)
    shapes: tuple[BatchShapes, BatchShapes] = (BatchShapes(), BatchShapes())  # of training, and of evaluation


@dataclass
class Recording:
    """Made as a trial begins, and filled in as it runs.

    The pacing reads it after every turn, and the verdict once at the end. It holds no tensor, module or callback, so
    it can be pickled, and a test can write one by hand.
    """

    request: TrialRequest
    earlier: Learned = field(default_factory=Learned)  # what earlier trials handed on
    device: DeviceRecord = field(default_factory=DeviceRecord)

    steps: list[StepEnd] = field(default_factory=list)
    samples: int = 0
    work: int = 0  # calls of models, backward passes and optimizers' steps
    backward_passes: int = 0
    optimizer_steps: int = 0
    compilations: int = 0
    sample_seconds: list[float] = field(default_factory=list)  # for each ordinary step after the first

    peak_bytes: int | None = None
    peak_at: tuple[str, int] = ("", 0)  # the phase and the step, from 1, in which the tensors reached their peak
    phase_bytes: dict[str, int] = field(default_factory=dict)
    phase_rises: dict[str, int] = field(default_factory=dict)  # the most above each one's start
    latest_phase: str = ""
    evaluation_calls: set[str] = field(default_factory=set)  # with an input of the evaluation's size
    piled_bytes: int = 0  # as the turn in hand began
    unpiled_phase_bytes: dict[str, int] = field(default_factory=dict)
    memory: MemoryUse = field(default_factory=MemoryUse)
    output_bytes: int = 0
    suspects_garbage: bool = False
    garbage_bytes: int = 0  # the most that reference cycles may hold in the real run; the trial has freed it
    has_batch_norm: bool = False
    needs_two_samples: bool = False
    meetings: Meetings = field(default_factory=dict)

    allocations: Allocations = field(default_factory=Allocations)
    course: Course = field(default_factory=Course)
    queues: Queues = field(default_factory=Queues)
    heap: HeapReading = field(default_factory=HeapReading)
    stretches: Stretches = field(default_factory=Stretches)
    notes: Notes = field(default_factory=Notes)
    decisions: dict[Hashable, str] = field(default_factory=dict)

    @property
    def tensor_peak_bytes(self) -> int | None:
        return max(self.phase_bytes.values(), default=None)

    def spread_of(self, loop: Loop) -> Spread | None:
        """If its cost is random, from the trial that has seen the most draws, or found a bound that still holds."""
        earlier = self.earlier.spreads.get(loop.name)
        own = loop.spread
        if not (earlier and own):
            return earlier or own
        if earlier.tail.is_bounded and own.tail.top / own.size <= earlier.tail.top / earlier.size:
            return earlier
        return max(earlier, own, key=lambda spread: spread.tail.count)

    def must_build_whole_pile(self, loop: Loop) -> bool:
        """Of one that spans the run beside steps that differ, replays know too little."""
        pile = self.course.piles.get(loop.name)
        has_worst = any(one and one.worst_count for one in (loop, loop.driver, *loop.inner))
        differ = has_worst or self.earlier.has_grown or self.spread_of(loop)
        return bool(self.request.validation and pile and pile.grows_over_run and differ)

    def note_decision(self, text: str, kind: Hashable = None) -> None:
        """For the caller's log. Only the first of each kind is kept, as a loop decides the same in every pass."""
        self.decisions.setdefault(kind or text, text)

    def forget_figures(self) -> None:
        """A program that tried its model on the CPU has moved on to another device."""
        self.steps.clear()
        self.phase_bytes.clear()
        self.unpiled_phase_bytes.clear()
        self.peak_bytes = None
        self.memory = MemoryUse()
        self.heap = HeapReading()

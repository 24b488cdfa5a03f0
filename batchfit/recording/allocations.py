"""A trial's trace, and where its steps lie in it. A position is a count of events."""

from dataclasses import dataclass, field

from batchfit.memory.allocator import LARGEST_SMALL_BLOCK, USUAL_RULES, AllocatorRules
from batchfit.memory.events import Event
from batchfit.memory.trace import BatchExtents, StepKind


@dataclass
class Allocations:
    is_open: bool = False  # events are being collected; they arrive here when the trace stops
    events: list[Event] = field(default_factory=list)
    sample: list[Event] = field(default_factory=list)  # of the first steps, in a trial that is not replayed
    rules: AllocatorRules = USUAL_RULES
    is_captured: bool = False  # the latest training step went into a CUDA graph, whose replays allocate nothing
    not_traced: str = ""  # why, on a device that should have a trace
    step_starts: dict[int, StepKind] = field(default_factory=dict)
    batch_extents: BatchExtents = field(default_factory=dict)
    # A run that is fast-forwarded goes on after its opening: the first steps, from which longer runs are built.
    is_opening: bool = True
    opening_bounds: list[int] = field(default_factory=list)
    worst_steps: set[int] = field(default_factory=set)  # their numbers in the opening
    turn_starts: list[int] = field(default_factory=list)
    step_ends: list[int] = field(default_factory=list)
    piling_turn_ends: list[int] = field(default_factory=list)
    singled_out_ends: list[int] = field(default_factory=list)  # of turns in which a test of the run's counts turned

    @property
    def large_counts(self) -> frozenset[int]:
        return frozenset(count for _, count in self.events or self.sample if count > LARGEST_SMALL_BLOCK)

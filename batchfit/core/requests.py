"""What a runner is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from batchfit.core.coupling import Meetings
from batchfit.core.heap import HeapGrowth
from batchfit.core.mixture import Mixture
from batchfit.core.records import MemoryUse, Outcome, Plan, Protection, Stage, Trial


@dataclass(frozen=True)
class CallerState:
    """What the calling process knows about a device that a worker cannot see."""

    free_bytes: int | None = None  # measured only if the caller already has a context there
    held_bytes: int = 0
    memory_fraction: float | None = None  # known only if the caller has started the device's driver


@dataclass(frozen=True)
class TrialRequest:
    size: int
    accumulation_steps: int
    steps: int
    margin: float
    validation: bool
    forecast_up_to: int | None = None  # asks for the largest size, up to this, that should pass validation
    mixture: Mixture | None = None  # gives each range of lengths a size of its own
    plan_within: Callable[[int], Plan | None] | None = None  # under a target, whose plans use only a few sizes
    is_timing: bool = False  # ordinary steps that nothing watches, for their speed alone
    multiple: int = 1  # of the sizes that may be tried
    eval_size: int | None = None  # of a program that takes one
    scouts: bool = False  # the first trial of a run that is fast-forwarded: at a tiny size, and as far as it can go
    fixed_counts: frozenset[int] = frozenset()  # the ``block_counts`` of trials of other sizes

    def blank_trial(self, pid: int) -> Trial:
        """A fit with no figures."""
        return Trial(
            self.size, Outcome.FIT, pid=pid, validation=self.validation, accumulation_steps=self.accumulation_steps
        )


@dataclass(frozen=True)
class Beat:
    """A trial's sign of life, at every phase of every step."""

    cap_bytes: int | None = None
    caps_host: bool = False  # the cap covers the host memory of the process and its children, so the watchdog keeps it
    is_busy: bool = False  # compiling, scanning, replaying or being timed, with no further sign for a while
    scanning: str = ""  # how far a long scan of the data has got
    stage: Stage = Stage.STARTING

    @classmethod
    def of_scan(cls, progress: str = "") -> "Beat":
        return cls(is_busy=True, scanning=progress, stage=Stage.SCANNING)


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps, with the device idle before and after."""

    samples: int
    seconds: float
    loader_seconds: float  # of those, what a faster loader could save
    machine_speed: float | None = None  # at fixed work, just before and after it

    @property
    def speed(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Timed:
    stretches: tuple[Stretch, ...]
    has_loader_workers: bool


@dataclass(frozen=True)
class DataFacts:
    """What the search needs to know about the data."""

    length: int | None = None  # samples for each rank
    keeps_last_batch: bool = False
    size_may_be_budget: bool = False  # of tokens, say. Then all small sizes make the same batches, of one sample
    warnings: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()  # as in a reply
    stretch: float = 1.0
    heaviest_sample: str = ""
    ordered_data: str = ""  # the name of the searched data, if only samples that stand close together meet in it
    sample_lengths: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by field, where ranges are wanted


class Served(NamedTuple):
    """The loader whose batch was in hand."""

    where: str
    batch_size: int


@dataclass(frozen=True)
class Evaluation:
    """Of a program that takes an evaluation size."""

    phases: frozenset[str] = frozenset()
    added_bytes: int = 0  # the most that one of them rose
    was_in_hand: bool = False  # as the trial ended
    samples: int | None = None  # at most, in the longest of its loaders


@dataclass(frozen=True)
class Failure:
    """Text only: a live exception would keep its frames and their tensors."""

    outcome: Outcome
    message: str
    traceback: str = ""
    ambiguous: bool = False
    ruins_process: bool = False
    remedy: str = ""
    bad_input: bool = False
    symptom: bool = False  # caused by another rank's failure
    needs_other_protection: bool = False  # it may have met a limit of the kernel's overlays
    place: str = ""  # the user's line, in a program
    loader: Served | None = None

    @property
    def is_fatal(self) -> bool:
        return self.outcome is Outcome.ERROR and not self.ambiguous


class SetupError(Exception):
    """The device or the workload could not be opened, so no trial ran."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class TrialReply:
    trial: Trial
    failure: Failure | None = None
    memory: MemoryUse | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    memory_taken: str | None = None
    clean_up_error: str = ""
    has_batch_norm: bool = False
    needs_two_samples: bool = False
    reusable: bool = True  # whether the process may run another trial
    held_back_writes: tuple[str, ...] = ()
    protection: Protection | None = None
    unseen: tuple[str, ...] = ()  # sentences: what the real run does and this validation left out, and how to reach it
    stretch: float = 1.0  # the memory of the real run's heaviest batch, against the heaviest that was run
    change: str = ""  # what shows that the run changes as it goes
    growth_warning: str = ""  # it holds unless the whole run is then followed
    host_size_limit: int | None = None  # above it, the loader's queues would not fit in the host's memory
    kept_output_bytes: int = 0  # by an ordinary loop, from one step to the next
    meetings: Meetings = field(default_factory=dict)  # where the loss could couple samples
    others_bytes: int = 0  # of the device, what other processes hold, where that is much
    evaluation: Evaluation = Evaluation()
    timed: Timed | None = None
    heap_growth: HeapGrowth | None = None
    block_counts: frozenset[int] = frozenset()  # the bytes of its trace's large blocks
    decisions: tuple[str, ...] = ()  # of its pacing and its verdict, with their reasons, for the caller's log

    def failed_by(self, failure: Failure) -> "TrialReply":
        trial = replace(self.trial, outcome=failure.outcome, message=failure.message, ambiguous=failure.ambiguous)
        return replace(self, trial=trial, failure=failure)

    @property
    def may_have_tripped_over_writes(self) -> bool:
        """In a worker that has run other trials: the real run would not find what they wrote."""
        return bool(self.failure and self.failure.is_fatal and self.held_back_writes)


class Runner(Protocol):
    """Turns a size into a trial record: in this process, in workers or in a run of a program."""

    device_name: str
    isolated: bool
    warnings: list[str]

    def run(self, request: TrialRequest) -> TrialReply: ...

"""The device interface: measure, cap and release memory."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from batchfit.core.heap import HeapReading
from batchfit.core.requests import CallerState
from batchfit.devices.kinds import kind_of
from batchfit.memory.allocator import AllocatorRules
from batchfit.memory.events import Event


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    memory_limit: int | None = None
    caller: CallerState = field(default_factory=CallerState)
    sharers: int = 1  # ranks on this machine; they divide the host's memory
    lacks_ranks: bool = False  # the real run has more of them than trials do

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Peak:
    reserved_bytes: int | None  # what counts against the budget
    tensor_bytes: int | None  # what was really in use


class AllocationTrace(Protocol):
    rules: AllocatorRules

    def event_count(self) -> int: ...

    def stop(self) -> list[Event]: ...


class BackwardWatch:
    """For a backend that learns of its memory from what a backward pass frees."""

    def before(self) -> None:
        pass

    def after(self) -> None:
        pass


class Device(ABC):
    """One device, as the process that runs trials sees it. A figure that a backend cannot give is None."""

    # Growth below this, per step, is noise.
    growth_noise_bytes = 4096
    pile_noise_bytes = 0  # its counters are exact, so any steady rise is a pile
    distributed_backend = "gloo"
    extra_context_bytes = 0
    # Kernels load as new shapes appear, and other processes come and go.
    budget_changes = False
    is_lazy = False  # nothing runs until ``finish_step``
    runs_ahead = True  # the host goes on while the device works
    cap_takes_time = False  # so a timing goes without
    peaks_include_freed = False  # so only a new high says anything

    def __init__(self, spec: DeviceSpec) -> None:
        self.spec = spec
        self.kind = kind_of(spec.name)
        self.torch_device = torch.device(spec.name)
        self.baseline_bytes: int | None = None

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many such devices there are, found without creating a context."""

    @classmethod
    def most_ranks(cls) -> int:
        return cls.count()

    @classmethod
    def caller_view(cls, name: str) -> CallerState:
        return CallerState()

    @abstractmethod
    def budget_bytes(self) -> int | None:
        """What the real run could use."""

    @abstractmethod
    def cap(self, limit_bytes: int | None) -> None:
        """Make allocations past the limit fail, where the backend can. None lifts the cap."""

    @abstractmethod
    def reserved_bytes(self) -> int | None: ...

    @abstractmethod
    def tensor_bytes(self) -> int | None: ...

    @abstractmethod
    def take_peak(self) -> Peak:
        """The peak since the last call."""

    def kept_bytes(self) -> int | None:
        """As ``tensor_bytes``, with the rounding that makes many tiny tensors add up."""
        return self.tensor_bytes()

    def overshoot_bytes(self) -> int:
        """By how much reserved memory can pass the cap with no error."""
        return 0

    def unused_bytes(self) -> int:
        """The part of ``reserved_bytes`` that takes no real memory."""
        return 0

    def bytes_beside_tensors(self) -> int:
        """What counts against the budget, and is no part of ``tensor_bytes``, though its peaks include it."""
        return 0

    def watch_backward(self, reading: HeapReading, gradient_bytes: Callable[[], int]) -> BackwardWatch:
        return BackwardWatch()

    def speed_gauge(self) -> Callable[[], float] | None:
        """Reads how fast the device is at this moment, if that changes by itself."""
        return None

    def release(self) -> None:
        gc.collect()

    def set_baseline(self) -> None:
        self.release()
        self.baseline_bytes = self.reserved_bytes()

    def leaked_bytes(self) -> int:
        """What is held beyond the baseline, after ``release``."""
        now = self.reserved_bytes()
        return 0 if now is None or self.baseline_bytes is None else max(0, now - self.baseline_bytes)

    def is_reusable(self) -> bool:
        """Whether another trial would start as the first did, leaks apart."""
        return True

    def prefer_repeatable(self) -> None:  # noqa: B027
        """Trade the real run's allocator for one whose fit is monotonic. Lasts for the life of the process."""

    def waste_in_proportion(self, share: float) -> None:  # noqa: B027
        """For a probe that fills this share of the room: waste that share of what the allocator will in a full run."""

    def is_capturing(self) -> bool:
        """Whether work now goes into a graph, to be replayed later."""
        return False

    def finish_step(self) -> None:  # noqa: B027
        """Make lazy or asynchronous work run, so that its errors and its memory belong to this step."""

    def retry_count(self) -> int:
        """How often the allocator has had to flush its cache to serve a request."""
        return 0

    def refusal_count(self) -> int:
        """How often the allocator has refused a request, whether or not the error was caught."""
        return 0

    def start_trace(self) -> AllocationTrace | None:
        """None on a backend that keeps no cache to fragment. Raises ``NotTracedError`` if it has one, and cannot."""
        return None

    def taken_bytes(self) -> tuple[int, int]:
        """What the caller, and what other processes, held before any trial, where that is much."""
        return 0, 0

"""Backends with PyTorch's caching allocator, whose ``torch.<backend>`` modules share one API."""

from types import ModuleType
from typing import Any

from batchfit.core.communicator import communicator_bytes
from batchfit.core.requests import CallerState
from batchfit.core.units import GIB, MIB
from batchfit.devices.base import AllocationTrace, Device, DeviceSpec, Peak
from batchfit.memory.trace import NotTracedError

# Before kernels load, a context takes some 300 to 600 MB, and none of it shows in PyTorch's counters.
LARGEST_CONTEXT_BYTES = 640 * MIB


class CachingDevice(Device):
    api: ModuleType
    budget_changes = True

    def __init__(self, spec: DeviceSpec) -> None:
        super().__init__(spec)
        self.index = self.torch_device.index or 0
        self.api.set_device(self.index)
        self.total_bytes = self.free_and_total(self.index)[1]
        self._first_fraction = self._fraction(self.index)  # the allocator's settings can hold one
        room = self.free_bytes() + self.reserved_bytes()
        # The real run has one context. While the caller holds one too, the worker's is an extra that it will not pay.
        lost = (spec.caller.free_bytes or 0) - room
        self.extra_context_bytes = lost if 0 < lost <= GIB else 0  # more than that went to another process
        self._most_room = room

    @classmethod
    def count(cls) -> int:
        return int(cls.api.device_count())

    @classmethod
    def has_context(cls, index: int) -> bool:
        return bool(cls.api.is_initialized())

    @classmethod
    def caller_view(cls, name: str) -> CallerState:
        index = int(name.partition(":")[2] or 0)
        if not cls.api.is_initialized():
            return CallerState()
        if not cls.has_context(index):
            return CallerState(memory_fraction=cls._fraction(index))
        cls.empty_cache()
        return CallerState(cls.free_and_total(index)[0], cls.api.memory_reserved(index), cls._fraction(index))

    @classmethod
    def empty_cache(cls) -> None:
        cls.api.empty_cache()

    @classmethod
    def free_and_total(cls, index: int) -> tuple[int, int]:
        free, total = cls.api.mem_get_info(index)
        return int(free), int(total)

    def free_bytes(self) -> int:
        return self.free_and_total(self.index)[0]

    def own_fraction(self) -> float:
        """The real run's."""
        return self.spec.caller.memory_fraction or self._first_fraction

    def budget_bytes(self) -> int:
        caller = self.spec.caller
        room = self.free_bytes() + self.reserved_bytes()
        self._most_room = max(self._most_room, room)
        if caller.free_bytes is not None:  # what has come free since was another process's, and no context
            self.extra_context_bytes = min(self.extra_context_bytes, max(0, caller.free_bytes - room))
        for_absent_ranks = communicator_bytes(self.total_bytes) if self.spec.lacks_ranks else 0
        return max(0, min(room + self.extra_context_bytes - for_absent_ranks, self._allowed_bytes()))

    def _allowed_bytes(self) -> int:
        """By the user's own limits."""
        limits = [int(self.own_fraction() * self.total_bytes)]
        if self.spec.memory_limit is not None:
            limits.append(self.spec.memory_limit)
        return min(limits) - self.spec.caller.held_bytes

    def cap(self, limit_bytes: int | None) -> None:
        # Capping also turns a driver's spill into host RAM (Windows, WSL2) into an error.
        fraction = self.own_fraction() if limit_bytes is None else limit_bytes / self.total_bytes
        if hasattr(self.api, "set_per_process_memory_fraction"):
            self.api.set_per_process_memory_fraction(float(min(1.0, max(fraction, 1e-9))), self.index)

    def reserved_bytes(self) -> int:
        # ``memory_reserved`` flattens every figure first, which takes as long as a small model's step.
        stats = self.api.memory_stats_as_nested_dict(self.index)
        return int(stats["reserved_bytes"]["all"]["current"]) if stats else 0

    def tensor_bytes(self) -> int:
        return self._tensor_stat(self.api.memory_stats_as_nested_dict(self.index), "current")

    def take_peak(self) -> Peak:
        stats = self.api.memory_stats_as_nested_dict(self.index)
        self.api.reset_peak_memory_stats(self.index)
        return Peak(stats["reserved_bytes"]["all"]["peak"], self._tensor_stat(stats, "peak"))

    def release(self) -> None:
        super().release()
        self.empty_cache()

    def finish_step(self) -> None:
        self.api.synchronize(self.index)

    def retry_count(self) -> int:
        return int(self.api.memory_stats_as_nested_dict(self.index).get("num_alloc_retries", 0))

    def refusal_count(self) -> int:
        return int(self.api.memory_stats_as_nested_dict(self.index).get("num_ooms", 0))

    def start_trace(self) -> AllocationTrace:
        raise NotTracedError(f"{self.spec.kind} keeps no history of them")

    def taken_bytes(self) -> tuple[int, int]:
        held = self.spec.caller.held_bytes
        total = self.total_bytes
        outside = total - self._most_room - self.extra_context_bytes - held
        callers = held if held > 0.02 * total else 0
        is_in_the_way = self.free_bytes() + self.reserved_bytes() + self.extra_context_bytes < self._allowed_bytes()
        others = outside if is_in_the_way and outside > LARGEST_CONTEXT_BYTES + 0.005 * total else 0
        return callers, others

    @classmethod
    def _fraction(cls, index: int) -> float:
        return float(getattr(cls.api, "get_per_process_memory_fraction", lambda _: 1.0)(index))

    @staticmethod
    def _tensor_stat(stats: dict[str, Any], which: str) -> int:
        # Requested bytes carry no block rounding, so they are linear in the size. cudaMallocAsync leaves them at 0.
        return int(stats["requested_bytes"]["all"][which] or stats["allocated_bytes"]["all"][which])

"""Backends with PyTorch's caching allocator, whose ``torch.<backend>`` modules share one API."""

from types import ModuleType
from typing import Any

from batchfit.core.requests import CallerState
from batchfit.core.units import GIB, MIB
from batchfit.devices.base import AllocationTrace, Device, DeviceSpec, Peak
from batchfit.memory.trace import NotTracedError

# A context takes some 300 to 600 MB, and none of it shows in PyTorch's counters.
LARGEST_CONTEXT_BYTES = 640 * MIB
_BLOCK_BYTES = 512


class CachingDevice(Device):
    api: ModuleType

    def __init__(self, spec: DeviceSpec) -> None:
        super().__init__(spec)
        self.index = self.torch_device.index or 0
        self.api.set_device(self.index)
        free, self.total_bytes = self.api.mem_get_info(self.index)
        room = free + self.api.memory_reserved(self.index)
        # The real run has one context. While the caller holds one too, the worker's is an extra that it will not pay.
        caller_free = spec.caller.free_bytes
        self.extra_context_bytes = 0 if caller_free is None else min(max(0, caller_free - room), GIB)
        self._outside_bytes = self.total_bytes - room - self.extra_context_bytes - spec.caller.held_bytes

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
        get_fraction = getattr(cls.api, "get_per_process_memory_fraction", lambda _: 1.0)
        if not cls.has_context(index):
            return CallerState(memory_fraction=get_fraction(index))
        cls.empty_cache()
        return CallerState(cls.api.mem_get_info(index)[0], cls.api.memory_reserved(index), get_fraction(index))

    @classmethod
    def empty_cache(cls) -> None:
        cls.api.empty_cache()

    def budget_bytes(self) -> int:
        caller = self.spec.caller
        limits = [
            self.api.mem_get_info(self.index)[0] + self.reserved_bytes() + self.extra_context_bytes,
            int(caller.memory_fraction * self.total_bytes) - caller.held_bytes,
        ]
        if self.spec.memory_limit is not None:
            limits.append(self.spec.memory_limit - caller.held_bytes)
        return max(0, min(limits))

    def cap(self, limit_bytes: int | None) -> None:
        # Capping also turns a driver's spill into host RAM (Windows, WSL2) into an error.
        fraction = self.spec.caller.memory_fraction if limit_bytes is None else limit_bytes / self.total_bytes
        if hasattr(self.api, "set_per_process_memory_fraction"):
            self.api.set_per_process_memory_fraction(float(min(1.0, max(fraction, 1e-9))), self.index)

    def reserved_bytes(self) -> int:
        return int(self.api.memory_reserved(self.index))

    def tensor_bytes(self) -> int:
        return self._tensor_stat(self.api.memory_stats_as_nested_dict(self.index), "current")

    def kept_bytes(self) -> int:
        stats = self.api.memory_stats_as_nested_dict(self.index)
        return self._tensor_stat(stats, "current") + _BLOCK_BYTES * int(stats["allocation"]["small_pool"]["current"])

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

    def start_trace(self) -> AllocationTrace:
        raise NotTracedError(f"{self.spec.kind} keeps no history of them")

    def taken_bytes(self) -> tuple[int, int]:
        held, outside, total = self.spec.caller.held_bytes, self._outside_bytes, self.total_bytes
        return held * (held > 0.02 * total), outside * (outside > LARGEST_CONTEXT_BYTES + 0.005 * total)

    @staticmethod
    def _tensor_stat(stats: dict[str, Any], which: str) -> int:
        # Requested bytes carry no block rounding, so they are linear in the size. cudaMallocAsync leaves them at 0.
        return int(stats["requested_bytes"]["all"][which] or stats["allocated_bytes"]["all"][which])

"""The traced GPU, as trials measure, cap and release it."""

from __future__ import annotations

from batchfit.devices.base import Device, DeviceSpec, Peak
from batchfit.devices.cuda_trace import DEFAULT_RULES
from batchfit.estimates.tracing.tracer import Tracer
from batchfit.memory.events import EARLIER_BLOCK, Event, stream_bits


class TracedDevice(Device):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(DeviceSpec("cuda:0"))
        self._reads = tracer.reads
        self._memory = tracer.memory
        self._budget_bytes = tracer.memory.allocator.capacity_bytes

    @classmethod
    def count(cls) -> int:
        return 1

    def budget_bytes(self) -> int:
        return self._budget_bytes

    def cap(self, limit_bytes: int | None) -> None:
        self._memory.allocator.capacity_bytes = self._budget_bytes if limit_bytes is None else limit_bytes

    def reserved_bytes(self) -> int:
        return self._memory.allocator.reserved_bytes

    def tensor_bytes(self) -> int:
        self._memory.settle()
        return self._memory.tensor_bytes

    def take_peak(self) -> Peak:
        memory = self._memory
        allocator = self._memory.allocator
        now = self.tensor_bytes()
        peak = Peak(allocator.peak_bytes, memory.peak_tensor_bytes)
        allocator.peak_bytes = allocator.reserved_bytes
        memory.peak_tensor_bytes = now
        return peak

    def release(self) -> None:
        super().release()
        self._memory.start_anew()

    def finish_step(self) -> None:
        self._reads.next_batch()
        self._memory.finish_step()

    def retry_count(self) -> int:
        return self._memory.allocator.retries

    def start_trace(self) -> _Trace:
        return _Trace(self)

    def events(self) -> list[Event]:
        """Since the last release."""
        self._memory.settle()
        return self._memory.events


class _Trace:
    rules = DEFAULT_RULES

    def __init__(self, device: TracedDevice) -> None:
        self._device = device
        self._start = len(device.events())

    def event_count(self) -> int:
        return len(self._device.events()) - self._start

    def stop(self) -> list[Event]:
        """Replays know a block by the position of its allocation."""
        events = self._device.events()[self._start :]
        positions = {block: position | stream_bits(block) for position, (block, count) in enumerate(events) if count}
        return [(positions.get(block, EARLIER_BLOCK), count) for block, count in events]

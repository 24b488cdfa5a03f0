"""The CPU, where the budget covers the whole process."""

import contextlib
import gc
import re
import sys
import threading
import time
from _io import FileIO
from collections.abc import Callable

import torch

from batchfit.core import host
from batchfit.core.heap import HeapReading
from batchfit.core.units import MIB
from batchfit.devices import glibc
from batchfit.devices.base import Device, DeviceSpec, Peak
from batchfit.devices.gauge import Gauge
from batchfit.devices.heap_watch import HeapWatch

_WASTE_ALLOWANCE = 1.15  # the heap's waste makes the largest size about this much smaller than its tensors would

_STATUS_FIELD = re.compile(rb"(VmData|VmRSS|VmHWM|RssAnon):\s*(\d+)")


class CpuDevice(Device):
    """Counts resident memory and cannot cap it: the caller's process watches the worker and stops it."""

    # Python's own objects come and go in the same heap.
    growth_noise_bytes = MIB // 4
    pile_noise_bytes = 4096
    runs_ahead = False
    cap_takes_time = True  # a thread reads the memory all the time; the caller's watchdog is enough for a timing
    peaks_include_freed = True  # which the heap has kept

    def __init__(self, spec: DeviceSpec) -> None:
        super().__init__(spec)
        self._peak_bytes = 0
        self._sampler: threading.Thread | None = None
        self._capped = self._has_fixed_threshold = False
        self._budget_bytes = 0
        # Start the thread pools now: under a tight limit, a thread that cannot start ends the process.
        weight = torch.ones(512, 512, requires_grad=True)
        with torch.enable_grad():
            (weight @ weight).relu().sum().backward()

    @classmethod
    def count(cls) -> int:
        return 1

    @classmethod
    def most_ranks(cls) -> int:
        return 8  # each is a whole interpreter, and DDP's buckets are the same on more

    def set_baseline(self) -> None:
        glibc.fill_slivers()
        super().set_baseline()
        self._in_use_baseline = self.tensor_bytes()
        self._module_count = len(sys.modules)
        self._live_baseline = _live_tensor_bytes()
        room = host.room_bytes() // self.spec.sharers + self.reserved_bytes()
        self._budget_bytes = min(room, self.spec.memory_limit or room)

    def budget_bytes(self) -> int:
        return self._budget_bytes

    def cap(self, limit_bytes: int | None) -> None:
        self._capped = limit_bytes is not None
        if self._capped and not (self._sampler and self._sampler.is_alive()):
            self._sampler = threading.Thread(target=self._sample, daemon=True)
            self._sampler.start()

    def reserved_bytes(self) -> int:
        return host.resident_bytes()

    def tensor_bytes(self) -> int:
        return glibc.in_use_bytes() or self.reserved_bytes()

    def take_peak(self) -> Peak:
        peak = max(self._peak_bytes, self.reserved_bytes())
        self._peak_bytes = 0
        return Peak(peak, peak)

    def bytes_beside_tensors(self) -> int:
        return self.reserved_bytes() - self.tensor_bytes()

    def watch_backward(self, reading: HeapReading, gradient_bytes: Callable[[], int]) -> HeapWatch:
        return HeapWatch(reading, gradient_bytes)

    def speed_gauge(self) -> Callable[[], float]:
        return Gauge().read

    def release(self) -> None:
        super().release()
        glibc.trim()

    def leaked_bytes(self) -> int:
        grown = self.tensor_bytes() - self._in_use_baseline
        if grown < MIB:
            return 0
        if (tensors := _live_tensor_bytes() - self._live_baseline) >= MIB:
            return tensors
        if len(sys.modules) > self._module_count:
            # Late imports stay, in the real run too.
            self._in_use_baseline = self.tensor_bytes()
            self._module_count = len(sys.modules)
            self.baseline_bytes = self.reserved_bytes()
            return 0
        return grown if grown > self._cache_allowance_bytes() else 0

    def is_reusable(self) -> bool:
        return self.reserved_bytes() <= (self.baseline_bytes or 0) + self._cache_allowance_bytes()

    def prefer_repeatable(self) -> None:
        glibc.fix_mmap_threshold()
        self._has_fixed_threshold = True

    def waste_in_proportion(self, share: float) -> None:
        """The tensors that will be small enough for the heap at the largest size then lie there at this one too."""
        if self._has_fixed_threshold:
            glibc.fix_mmap_threshold(int(_WASTE_ALLOWANCE * share * glibc.settled_threshold()))

    def _cache_allowance_bytes(self) -> int:
        """The maths libraries keep buffers for each thread, and kernels for each shape."""
        return (48 + 16 * torch.get_num_threads()) * MIB

    def _sample(self) -> None:
        while self._capped:
            self._peak_bytes = max(self._peak_bytes, self.reserved_bytes())
            time.sleep(0.002)


class LinuxCpuDevice(CpuDevice):
    """Counts private writable memory, which RLIMIT_DATA caps with real, catchable allocator errors."""

    # Thread stacks and BLAS buffers are mapped but barely touched, and on a large machine they come to gigabytes.
    _MOST_UNTOUCHED_BYTES = 512 * MIB

    def __init__(self, spec: DeviceSpec) -> None:
        import resource

        super().__init__(spec)
        self._original_limits = resource.getrlimit(resource.RLIMIT_DATA)
        status = _status()
        charged = max(status["VmRSS"], min(status["VmData"], status["VmRSS"] + self._MOST_UNTOUCHED_BYTES))
        self._uncharged_bytes = status["VmData"] - charged

    def budget_bytes(self) -> int:
        inherited = self._original_limits[0]
        return self._budget_bytes if inherited < 0 else min(self._budget_bytes, inherited - self._uncharged_bytes)

    def cap(self, limit_bytes: int | None) -> None:
        import resource

        soft = self._original_limits[0] if limit_bytes is None else limit_bytes + self._uncharged_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (soft, self._original_limits[1]))

    def reserved_bytes(self) -> int:
        return _status()["VmData"] - self._uncharged_bytes

    def unused_bytes(self) -> int:
        return max(0, self.reserved_bytes() - _status().get("RssAnon", sys.maxsize))

    def take_peak(self) -> Peak:
        status = _status()
        try:
            with FileIO("/proc/self/clear_refs", "w") as file:
                file.write(b"5")  # resets VmHWM
        except OSError:
            return Peak(None, None)
        # Only resident memory has a high-water mark; what it lost since the peak, VmData lost too.
        peak = status["VmData"] - self._uncharged_bytes + status["VmHWM"] - status["VmRSS"]
        return Peak(peak, peak)


def _status() -> dict[str, int]:
    """It is read several times in each step, so it goes past ``pathlib`` and what guards ``open``."""
    with FileIO("/proc/self/status") as file:
        status = {name.decode(): int(kib) * 1024 for name, kib in _STATUS_FIELD.findall(file.readall())}
    status.setdefault("VmHWM", status["VmRSS"])
    return status


def _live_tensor_bytes() -> int:
    storages = {}
    for candidate in gc.get_objects():
        if type(candidate) in (torch.Tensor, torch.nn.Parameter) and candidate.device.type == "cpu":
            with contextlib.suppress(RuntimeError, NotImplementedError):  # sparse tensors have no single storage
                storage = candidate.untyped_storage()
                storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())

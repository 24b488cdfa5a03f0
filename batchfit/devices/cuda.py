"""CUDA, and ROCm, whose PyTorch build answers to the same API."""

from __future__ import annotations

import ctypes
import itertools
import subprocess
import sys

import torch

from batchfit.devices.caching import CachingDevice
from batchfit.devices.recording import EARLIER_BLOCK, Event

_MOST_EVENTS = 400_000
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_ASK_THE_DRIVER = f"""
import ctypes
driver, count = ctypes.CDLL({_DRIVER!r}), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


class CudaDevice(CachingDevice):
    api = torch.cuda
    distributed_backend = "nccl"
    _recording = False

    @classmethod
    def count(cls) -> int:
        if torch.version.cuda is None or torch.cuda.is_initialized():
            return super().count()
        if (by_nvml := torch.cuda._device_count_nvml()) >= 0:
            return by_nvml
        try:
            ctypes.CDLL(_DRIVER)
        except OSError:
            return 0
        # Without NVML, torch would ask the driver, and after that this process could no longer fork and use CUDA.
        asked = subprocess.run([sys.executable, "-IS", "-c", _ASK_THE_DRIVER], capture_output=True, text=True)
        return int(asked.stdout) if asked.stdout.strip().isdigit() else 0

    @classmethod
    def has_context(cls, index: int) -> bool:
        return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]

    @classmethod
    def empty_cache(cls) -> None:
        # These workspaces outlast empty_cache.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def release(self) -> None:
        torch.backends.cuda.cufft_plan_cache[self.index].clear()
        super().release()

    def start_recording(self) -> None:
        # Recording is process-wide, and the user may be using it.
        self._recording = torch.cuda.get_allocator_backend() == "native" and not torch._C._cuda_isHistoryEnabled()
        if self._recording:
            torch.cuda.memory._record_memory_history("all", context=None, max_entries=_MOST_EVENTS)
            self._first_event = self._event_count()

    def recorded_events(self) -> int:
        return self._event_count() - self._first_event if self._recording else 0

    def stop_recording(self) -> list[Event] | None:
        if not self._recording:
            return None
        trace = torch.cuda.memory._snapshot()["device_traces"][self.index]
        torch.cuda.memory._record_memory_history(None)
        self._recording = False
        events: list[Event] = []
        live: dict[int, int] = {}
        blocks = itertools.count()
        for entry in trace:
            if entry["action"] == "alloc":
                live[entry["addr"]] = next(blocks)
                events.append((live[entry["addr"]], entry["size"]))
            elif entry["action"] == "free_requested":
                events.append((live.pop(entry["addr"], EARLIER_BLOCK), 0))
        return events if len(trace) < _MOST_EVENTS else None

    def replay(self, events: list[Event], cap_bytes: int) -> bool:
        allocate, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
        stream = torch.cuda.current_stream(self.index).cuda_stream
        live: dict[int, int] = {}
        self.cap(cap_bytes)
        try:
            for block, count in events:
                if count:
                    live[block] = allocate(count, stream)
                elif block != EARLIER_BLOCK:
                    free(live.pop(block))
            return True
        except torch.OutOfMemoryError:
            return False
        finally:
            for address in live.values():
                free(address)
            self.cap(None)
            torch.cuda.empty_cache()

    def _event_count(self) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(self.index)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])

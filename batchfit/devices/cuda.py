"""CUDA, and ROCm, whose PyTorch build answers to the same API."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Iterable

import torch

from batchfit.devices.caching import CachingDevice
from batchfit.devices.cuda_trace import Trace, allocates
from batchfit.replay.recording import Event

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
    has_replays = True
    _trace: Trace | None = None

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
        self._trace = Trace(self.index) if Trace.is_possible() else None

    def recorded_events(self) -> int:
        return self._trace.event_count() if self._trace else 0

    def stop_recording(self) -> list[Event] | None:
        trace, self._trace = self._trace, None
        return trace.stop() if trace else None

    def replay(self, events: Iterable[Event], cap_bytes: int) -> bool:
        self.cap(cap_bytes)
        try:
            return allocates(events, self.index)
        finally:
            self.cap(None)
            torch.cuda.empty_cache()

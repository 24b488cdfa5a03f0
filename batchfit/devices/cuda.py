"""CUDA, and ROCm, whose PyTorch build answers to the same API."""

import ctypes
import subprocess
import sys

import torch

from batchfit._compat import cuda
from batchfit.devices.caching import CachingDevice
from batchfit.devices.cuda_trace import CudaTrace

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

    @classmethod
    def count(cls) -> int:
        if torch.version.cuda is None or torch.cuda.is_initialized():
            return super().count()
        if (by_nvml := cuda.count_by_nvml()) >= 0:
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
        return cuda.has_context(index)

    @classmethod
    def empty_cache(cls) -> None:
        # These workspaces outlast empty_cache.
        cuda.clear_cublas_workspaces()
        torch.cuda.empty_cache()

    def release(self) -> None:
        torch.backends.cuda.cufft_plan_cache[self.index].clear()
        super().release()

    def start_trace(self) -> CudaTrace:
        return CudaTrace(self.index)

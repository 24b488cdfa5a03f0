"""CUDA, and ROCm, whose PyTorch build answers to the same API."""

from __future__ import annotations

import torch

from batchfit.devices.caching import CachingDevice


class CudaDevice(CachingDevice):
    api = torch.cuda
    distributed_backend = "nccl"

    @classmethod
    def has_context(cls, index: int) -> bool:
        return bool(torch._C._cuda_hasPrimaryContext(index))

    @classmethod
    def empty_cache(cls) -> None:
        # These workspaces outlast empty_cache.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def release(self) -> None:
        torch.backends.cuda.cufft_plan_cache[self.index].clear()
        super().release()

"""Intel GPUs."""

import torch

from batchfit.core import host
from batchfit.devices.caching import CachingDevice


class XpuDevice(CachingDevice):
    api = torch.xpu
    distributed_backend = "xccl"

    @classmethod
    def free_and_total(cls, index: int) -> tuple[int, int]:
        try:
            return super().free_and_total(index)
        except RuntimeError:  # some integrated GPUs cannot tell; their memory is the host's
            total = int(cls.api.get_device_properties(index).total_memory)
            on_host = host.room_bytes()
            return max(0, min(total - cls.api.memory_reserved(index), on_host)), total

    def kept_bytes(self) -> int:
        """Its statistics count no blocks, but this figure has their rounding."""
        return int(self.api.memory_allocated(self.index))

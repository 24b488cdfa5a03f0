"""Apple GPUs."""

import os

import torch

from batchfit.devices.base import Device, Peak

_DEFAULT_WATERMARK = 1.7  # PyTorch's own


class MpsDevice(Device):
    @classmethod
    def count(cls) -> int:
        return int(torch.backends.mps.is_available())

    def own_fraction(self) -> float:
        """The real run's limit, as a share of Metal's recommended working set. 0 stands for none."""
        if self.spec.caller.memory_fraction is not None:
            return self.spec.caller.memory_fraction
        return float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or _DEFAULT_WATERMARK)

    def budget_bytes(self) -> int:
        # Past the recommended working set the system swaps rather than fails.
        most = int(min(1.0, self.own_fraction() or 1.0) * torch.mps.recommended_max_memory())
        return min(most, self.spec.memory_limit or most)

    def cap(self, limit_bytes: int | None) -> None:
        if limit_bytes is None:
            fraction = self.own_fraction()
        else:
            fraction = max(limit_bytes / torch.mps.recommended_max_memory(), 1e-9)
        torch.mps.set_per_process_memory_fraction(float(fraction))

    def reserved_bytes(self) -> int:
        return int(torch.mps.driver_allocated_memory())

    def tensor_bytes(self) -> int:
        return int(torch.mps.current_allocated_memory())

    def take_peak(self) -> Peak:
        return Peak(None, None)  # MPS has no peak counter

    def set_baseline(self) -> None:
        super().set_baseline()
        self._tensor_baseline = self.tensor_bytes()

    def leaked_bytes(self) -> int:
        # The driver's figure includes compiled graphs, which stay cached.
        return max(0, self.tensor_bytes() - self._tensor_baseline)

    def release(self) -> None:
        super().release()
        torch.mps.empty_cache()

    def finish_step(self) -> None:
        torch.mps.synchronize()

"""Apple GPUs."""

import torch

from batchfit.devices.base import Device, Peak


class MpsDevice(Device):
    @classmethod
    def count(cls) -> int:
        return int(torch.backends.mps.is_available())

    def budget_bytes(self) -> int:
        # Past Metal's recommended working set the system swaps rather than fails.
        recommended = int(torch.mps.recommended_max_memory())
        return min(recommended, self.spec.memory_limit or recommended)

    def cap(self, limit_bytes: int | None) -> None:
        default_watermark = 1.7  # PyTorch's own
        fraction = default_watermark if limit_bytes is None else limit_bytes / torch.mps.recommended_max_memory()
        torch.mps.set_per_process_memory_fraction(float(max(fraction, 1e-9)))  # 0 would mean no limit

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

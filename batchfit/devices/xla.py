"""XLA devices, through torch-xla."""

import importlib.util

import torch

from batchfit.devices.base import Device, DeviceSpec, Peak


class XlaDevice(Device):
    is_lazy = True

    def __init__(self, spec: DeviceSpec) -> None:
        import torch_xla
        import torch_xla.core.xla_model

        super().__init__(spec)
        self._xla = torch_xla
        self._xm = torch_xla.core.xla_model
        self.torch_device = torch_xla.device(self.torch_device.index)

    @classmethod
    def count(cls) -> int:
        # Asking the runtime would claim the device, and a TPU serves one process at a time.
        return int(importlib.util.find_spec("torch_xla") is not None)

    def budget_bytes(self) -> int | None:
        return min(filter(None, [self._figure("bytes_limit"), self.spec.memory_limit]), default=None)

    def cap(self, limit_bytes: int | None) -> None:
        """XLA has no cap; the trial compares the peak with the limit afterwards."""

    def reserved_bytes(self) -> int | None:
        return self._figure("bytes_used")

    def tensor_bytes(self) -> int | None:
        return self._figure("bytes_used")

    def take_peak(self) -> Peak:
        return Peak(self._figure("peak_bytes_used"), None)

    def is_reusable(self) -> bool:
        # The peak cannot be reset, so where it is known, only a new process can measure a smaller one.
        return self._figure("peak_bytes_used") is None

    def finish_step(self) -> None:
        # Nothing is compiled, allocated or run until this boundary.
        marker = torch.zeros(1, device=self.torch_device) + 1
        self._xla.sync(wait=True)
        # A failed execution shows only when one of its outputs is read.
        marker.cpu()

    def _figure(self, name: str) -> int | None:
        try:
            return int(self._xm.get_memory_info(self.torch_device)[name])
        except (RuntimeError, KeyError):  # the CPU runtime keeps no statistics
            return None

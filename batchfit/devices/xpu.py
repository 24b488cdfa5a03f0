"""Intel GPUs."""

import torch

from batchfit.devices.caching import CachingDevice


class XpuDevice(CachingDevice):
    api = torch.xpu
    distributed_backend = "xccl"

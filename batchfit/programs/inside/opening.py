"""Open the device that a program is seen to use, in the middle of its own work."""

import contextlib

import torch

from batchfit.devices import open_device
from batchfit.devices.base import Device, DeviceSpec


def full_name(device: torch.device) -> str:
    if device.type not in ("cuda", "xpu"):
        return device.type
    return f"{device.type}:{getattr(torch, device.type).current_device() if device.index is None else device.index}"


def open_unnoticed(spec: DeviceSpec) -> Device:
    """Opening a device makes it the current one, which is the program's to choose."""
    current = torch.cuda.device(spec.name) if spec.kind == "cuda" else contextlib.nullcontext()
    with current, torch.inference_mode(False):
        return open_device(spec)

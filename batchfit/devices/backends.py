"""The choice between the backends."""

import os
import sys
from functools import cache

import torch

from batchfit.core.errors import InputError
from batchfit.devices.base import Device, DeviceSpec
from batchfit.devices.cpu import CpuDevice, LinuxCpuDevice
from batchfit.devices.cuda import CudaDevice
from batchfit.devices.kinds import kind_of
from batchfit.devices.mps import MpsDevice
from batchfit.devices.xla import XlaDevice
from batchfit.devices.xpu import XpuDevice

# Best first.
BACKENDS: dict[str, type[Device]] = {
    "cuda": CudaDevice,
    "xpu": XpuDevice,
    "mps": MpsDevice,
    "xla": XlaDevice,
    "cpu": LinuxCpuDevice if sys.platform == "linux" else CpuDevice,
}


def open_device(spec: DeviceSpec) -> Device:
    return BACKENDS[spec.kind](spec)


def resolve_device(device: object) -> str:
    """The full name of the device that the user means, found without creating a context on it."""
    count_of = cache(lambda kind: BACKENDS[kind].count())  # counting can take a process of its own
    if device is None or device == "auto":
        device = next(kind for kind in BACKENDS if _may_be_default(kind) and count_of(kind))
    elif isinstance(device, int) and not isinstance(device, bool):
        device = f"cuda:{device}"
    kind, _, index = str(device).partition(":")
    kind = {"gpu": "cuda", "rocm": "cuda", "hip": "cuda", "tpu": "xla"}.get(kind, kind)
    if kind not in BACKENDS or not (index == "" or index.isdigit()):
        raise InputError(f'device must be one of {", ".join(BACKENDS)}, or one such as "cuda:1", not {device!r}.')
    count = count_of(kind)
    if count == 0 or (kind_of(kind).is_numbered and int(index or 0) >= count):
        raise InputError(f"device={str(device)!r} is not available: this PyTorch sees {count} {kind} device(s).")
    if not kind_of(kind).is_numbered:
        return kind
    api = getattr(torch, kind)
    current = api.current_device() if api.is_initialized() else 0
    return f"{kind}:{index or current or int(os.environ.get('LOCAL_RANK', 0)) % count}"


def _may_be_default(kind: str) -> bool:
    # torch-xla installs anywhere, so being installed does not show that there is such a device.
    return kind != "xla" or os.environ.get("PJRT_DEVICE", "CPU") != "CPU"

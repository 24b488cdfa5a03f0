"""The device's kind and free memory, found without importing torch, which alone takes seconds."""

import platform
import subprocess
import sys
from dataclasses import dataclass

from batchfit.core import host
from batchfit.devices.kinds import kind_of

# In a process of its own, so that the real run inherits no context.
_ASK_THE_DRIVER = """
import ctypes, sys
driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, context = ctypes.c_int(), ctypes.c_int(int(sys.argv[1])), ctypes.c_void_p()
name, free, total = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t()
failed = (
    driver.cuInit(0)
    or driver.cuDeviceGetCount(ctypes.byref(count))
    or driver.cuDeviceGet(ctypes.byref(device), device)
    or driver.cuDeviceGetName(name, 256, device)
    or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    or driver.cuCtxSetCurrent(context)
    or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
)
failed or print(free.value, count.value, total.value, name.value.decode())
"""


@dataclass(frozen=True)
class DeviceState:
    identity: str
    free_bytes: int


def device_state(name: str, ranks: int) -> DeviceState | None:
    """Of the fullest device that the ranks use. None where it cannot be told."""
    kind, _, index = name.partition(":")
    if kind_of(name).is_host:
        # A program that finds a GPU will use it.
        return DeviceState(f"{platform.machine()} {_ask([0])[0].partition(' ')[2]}", host.available_bytes())
    if kind != "cuda":
        return None
    answers = [
        answer.partition(" ") for answer in _ask(list(range(ranks)) if ranks > 1 else [int(index or 0)]) if answer
    ]
    return DeviceState(", ".join(one[2] for one in answers), min(int(one[0]) for one in answers)) if answers else None


def _ask(indices: list[int]) -> list[str]:
    command = [sys.executable, "-IS", "-c", _ASK_THE_DRIVER]
    asked = [
        subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        for i in indices
    ]
    return [process.communicate()[0].strip() for process in asked]

"""Ask the driver from a process of its own, so that this one can still fork and use CUDA."""

import ctypes
import subprocess
import sys
import uuid

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_LIST_CARDS = f"""
import ctypes
driver, count, name = ctypes.CDLL({_DRIVER!r}), ctypes.c_int(), ctypes.create_string_buffer(16)
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    driver.cuDeviceGetUuid(name, index)
    print(name.raw.hex())
"""


def is_installed() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def cards_of_a_new_process() -> list[str]:
    """Their UUIDs, by index."""
    if not is_installed():
        return []
    asked = subprocess.run([sys.executable, "-IS", "-c", _LIST_CARDS], capture_output=True, text=True)
    return [str(uuid.UUID(word)) for word in asked.stdout.split()]

"""glibc's malloc, where it is the allocator. Elsewhere these do nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEAST_THRESHOLD = 1 << 16
MOST_THRESHOLD = 32 << 20  # where the moving threshold stops
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def in_use_bytes() -> int | None:
    if _libc is None or not hasattr(_libc, "mallinfo2"):
        return None
    _libc.mallinfo2.restype = _Mallinfo
    info = _libc.mallinfo2()
    return int(info.uordblks + info.hblkhd)


def trim() -> None:
    if _libc is not None:
        _libc.malloc_trim(0)


def fix_mmap_threshold(count: int = 0) -> None:
    """Under the default, moving threshold, the heap fragments and a size can fail where a larger one passes."""
    if _libc is not None:
        count = min(max(count, _LEAST_THRESHOLD), MOST_THRESHOLD)
        _libc.mallopt(_M_MMAP_THRESHOLD, count)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * count)  # as glibc moves it

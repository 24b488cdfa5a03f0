"""glibc's malloc, where it is the allocator. Elsewhere these do nothing."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import struct
from collections.abc import Iterable
from pathlib import Path

Span = tuple[int, int]  # of addresses

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEAST_THRESHOLD = 1 << 16  # below it, mapping each block wastes much of a page and makes steps slow
_MOST_THRESHOLD = 32 << 20  # where the moving threshold stops
_HEADER = struct.Struct("NN")  # of a block: 0 if it is mapped apart, and then its size with flags in the low bits
_IS_MAPPED = 2
_MANY_SLIVERS, _MOST_FILLINGS = 5_000, 3  # the widest sliver holds three of the smallest blocks
_ANONYMOUS_REGION = re.compile(rb"^(\w+)-(\w+) rw-p \S+ \S+ 0 *$", re.MULTILINE)
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _info() -> _Mallinfo:
    if _libc is None or not hasattr(_libc, "mallinfo2"):
        return _Mallinfo()
    _libc.mallinfo2.restype = _Mallinfo
    info: _Mallinfo = _libc.mallinfo2()
    return info


def in_use_bytes() -> int:
    info = _info()
    return int(info.uordblks + info.hblkhd)


def free_heap_bytes() -> int:
    return int(_info().fordblks)


def mapped_blocks() -> set[Span]:
    """The blocks outside the heap. glibc keeps no list of them, and the kernel merges neighbours into one region."""
    regions = _ANONYMOUS_REGION.findall(Path("/proc/self/maps").read_bytes())
    return blocks_within((int(start, 16), int(end, 16)) for start, end in regions)


def blocks_within(regions: Iterable[Span]) -> set[Span]:
    blocks = set()
    # Through a file, reading what has been unmapped is an error and no crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for address, end in regions:
            with contextlib.suppress(OSError):
                while address < end:
                    before, flagged = _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, address))
                    count = flagged - _IS_MAPPED
                    if not before and 0 < count <= end - address and not count % mmap.PAGESIZE:
                        blocks.add((address, address + count))
                        address += count
                    else:
                        address += mmap.PAGESIZE
    return blocks


def settled_threshold() -> int:
    """From how many bytes the real run maps a block apart, once it is under way."""
    setting = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    return min(int(setting), _MOST_THRESHOLD) if setting.isdecimal() else _MOST_THRESHOLD


def fill_slivers() -> None:
    """Each small tensor leaves a sliver free, and every reading of the heap walks them all: 60 ms for a million."""
    for _ in range(_MOST_FILLINGS):
        count = _info().ordblks
        if _libc is None or count < _MANY_SLIVERS:
            return
        for _ in range(count):
            _libc.malloc(1)


def trim() -> None:
    if _libc is not None:
        _libc.malloc_trim(0)


def fix_mmap_threshold(count: int = 0) -> None:
    """Under the default, moving threshold, the heap fragments and a size can fail where a larger one passes."""
    if _libc is not None:
        count = min(max(count, _LEAST_THRESHOLD), _MOST_THRESHOLD)
        _libc.mallopt(_M_MMAP_THRESHOLD, count)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * count)  # as glibc moves it

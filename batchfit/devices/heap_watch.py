"""See which blocks of the CPU's memory a step saves for its backward pass."""

import mmap
from collections import Counter
from collections.abc import Callable

from batchfit.core.heap import HeapReading, SavedBlocks
from batchfit.core.units import MIB
from batchfit.devices import glibc
from batchfit.devices.base import BackwardWatch

# Listing the blocks takes a tenth of a second, so only a clear rise is looked into.
_LEAST_RISE_BYTES, _LEAST_RISE_SHARE = 8 * MIB, 1 / 16


class HeapWatch(BackwardWatch):
    """Keeps those of the backward pass that frees the most."""

    def __init__(self, reading: HeapReading, gradient_bytes: Callable[[], int]) -> None:
        self._reading = reading
        self._reading.threshold = glibc.settled_threshold()
        self._gradient_bytes = gradient_bytes
        self._most_used_bytes = glibc.in_use_bytes()
        self._before: tuple[set[glibc.Span], int] | None = None

    def before(self) -> None:
        self._before = None
        used = glibc.in_use_bytes()
        if used > self._most_used_bytes + max(_LEAST_RISE_BYTES, _LEAST_RISE_SHARE * self._reading.blocks.total_bytes):
            self._most_used_bytes = used
            try:
                self._before = glibc.mapped_blocks(), used - self._gradient_bytes()
            except OSError:  # a sandbox may hide the process's own memory
                self._reading.was_refused = True

    def after(self) -> None:
        self._reading.free_bytes = max(self._reading.free_bytes, glibc.free_heap_bytes())
        if self._before is None:
            return
        blocks, used = self._before
        self._before = None
        freed = used - (glibc.in_use_bytes() - self._gradient_bytes())
        # A block's header does not follow the size.
        mapped = [end - start - mmap.PAGESIZE for start, end in blocks - glibc.blocks_within(blocks)]
        if freed > self._reading.blocks.total_bytes:
            self._reading.blocks = SavedBlocks(Counter(mapped), max(0, freed - sum(mapped)))

"""A model of PyTorch's CUDA caching allocator. tests/cuda/test_allocator.py holds it to the real one."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from batchfit.core.units import MIB
from batchfit.memory.events import FLUSH, LAST_POSITION, STREAM_SHIFT, Event

# PyTorch's own constants.
_ROUNDING = 512
LARGEST_SMALL_BLOCK = MIB
_SMALL_SEGMENT, _SHARED_SEGMENT, _SEGMENT_ROUNDING = 2 * MIB, 20 * MIB, 2 * MIB
_OWN_SEGMENT_FROM = 10 * MIB
_UNSPLIT_WASTE = 20 * MIB
# A free block is one integer, size then address, so that a sorted list gives the best fit.
_ADDRESS_BITS = 64
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1

_MIDDLE_ADDRESS = 1 << _ADDRESS_BITS - 1


@dataclass(frozen=True)
class AllocatorRules:
    """What differs between one process's allocator and another's."""

    max_split_bytes: float = math.inf  # PyTorch's max_split_size_mb
    prefers_newer_segments: bool = False  # among free blocks of one size


USUAL_RULES = AllocatorRules()


@dataclass
class CachingAllocator:
    """Serves requests from cached segments. At its capacity it gives back those that are wholly free, and retries."""

    capacity_bytes: int
    rules: AllocatorRules = USUAL_RULES

    def __post_init__(self) -> None:
        self.reserved_bytes = self.peak_bytes = self.retries = self.requests = 0
        self._pools: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))  # small, large; by stream
        self._free_from: dict[int, int] = {}  # a free block's end, by its start
        self._free_until: dict[int, int] = {}  # and its start, by its end
        self._segments: dict[int, int] = {}  # ends by start
        self._live: dict[int, tuple[int, int, list[int]]] = {}
        self._addresses_used = 0

    def run(self, events: Iterable[Event]) -> bool:
        """False at the first request that cannot be served. One flat loop, as it runs millions of times."""
        live = self._live
        free_from = self._free_from
        free_until = self._free_until
        small, large = self._pools[0]
        max_split = self.rules.max_split_bytes
        for block, count in events:
            if count:
                self.requests += 1
                size = -(-count // _ROUNDING) * _ROUNDING
                is_small = size <= LARGEST_SMALL_BLOCK
                pool = small if is_small else large
                if block > LAST_POSITION:
                    pool = self._pools[block >> STREAM_SHIFT][not is_small]
                index = bisect_left(pool, size << _ADDRESS_BITS)
                found = pool[index] >> _ADDRESS_BITS if index < len(pool) else 0
                if found and (found < max_split or (size >= max_split and found < size + _UNSPLIT_WASTE)):
                    start = pool.pop(index) & _ADDRESS_MASK
                    end = free_from.pop(start)
                    del free_until[end]
                elif segment := self._new_segment(size, pool):
                    start, end = segment
                else:
                    return False
                rest = end - start - size
                if rest and (is_small or (rest > LARGEST_SMALL_BLOCK and size < max_split)):
                    free_from[end - rest] = end
                    free_until[end] = end - rest
                    end -= rest
                    insort(pool, rest << _ADDRESS_BITS | end)
                live[block] = start, end, pool
            elif block in live:
                start, end, pool = live.pop(block)
                if start in free_until:
                    before = free_until.pop(start)
                    del pool[bisect_left(pool, start - before << _ADDRESS_BITS | before)]
                    start = before
                if end in free_from:
                    after = free_from.pop(end)
                    del pool[bisect_left(pool, after - end << _ADDRESS_BITS | end)]
                    end = after
                free_from[start] = end
                free_until[end] = start
                insort(pool, end - start << _ADDRESS_BITS | start)
            elif block == FLUSH:
                self._flush()
        return True

    def _flush(self) -> None:
        for pools in self._pools.values():
            for pool in pools:
                for key in list(pool):
                    self._release_if_whole(key, pool)

    def _new_segment(self, size: int, pool: list[int]) -> tuple[int, int] | None:
        length = _SMALL_SEGMENT if size <= LARGEST_SMALL_BLOCK else _SHARED_SEGMENT
        if size >= _OWN_SEGMENT_FROM:
            length = -(-size // _SEGMENT_ROUNDING) * _SEGMENT_ROUNDING
        most = self.capacity_bytes - length
        if self.reserved_bytes > most and not (self._release_unsplit(size, pool) and self.reserved_bytes <= most):
            self.retries += 1
            self._flush()
            if self.reserved_bytes > most:
                return None
        self.reserved_bytes += length
        self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)
        start = self._address_for(length)
        self._segments[start] = start + length
        return start, start + length

    def _address_for(self, length: int) -> int:
        used = self._addresses_used
        self._addresses_used += length + _ROUNDING  # the gap keeps blocks of two segments from merging
        return _MIDDLE_ADDRESS - self._addresses_used if self.rules.prefers_newer_segments else used

    def _release_unsplit(self, size: int, pool: list[int]) -> bool:
        """Before a whole flush: an oversize block that would hold the request, or the largest that add up to it."""
        wanted = max(size, self.rules.max_split_bytes)
        oversize = [key for key in pool if key >> _ADDRESS_BITS >= self.rules.max_split_bytes]
        for key in [key for key in oversize if key >> _ADDRESS_BITS >= wanted][:1] or reversed(oversize):
            self._release_if_whole(key, pool)
            if (wanted := wanted - (key >> _ADDRESS_BITS)) <= 0:
                return True
        return False

    def _release_if_whole(self, key: int, pool: list[int]) -> None:
        start = key & _ADDRESS_MASK
        if (end := self._free_from[start]) == self._segments.get(start):
            del pool[bisect_left(pool, key)], self._free_from[start], self._free_until[end], self._segments[start]
            self.reserved_bytes -= end - start

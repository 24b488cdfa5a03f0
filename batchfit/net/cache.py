"""Stand in for the flush of the allocator's cache. It turns to the reserve first, so it no longer makes its own."""

from collections.abc import Iterable

import torch

from batchfit._compat import cuda_pools
from batchfit.core.units import MIB

_OWN_SEGMENT_FROM = 10 * MIB  # the allocator's; smaller requests share segments
_SHARED_SEGMENT = 20 * MIB
_PINNED_BELOW = 0.5  # of a segment, in use
_SPARE_SHARE = 0.04  # of the card, for small segments, and for what CUDA and NCCL take outside the allocator


def idle_segments(index: int) -> list[int]:
    """The sizes of those on the current stream that a flush would give back."""
    return [segment["total_size"] for segment in _own_segments(index) if not segment["active_size"]]


def pinned_segments(index: int) -> list[cuda_pools.Segment]:
    """Large ones that a flush would keep though most of each is idle."""
    large = (segment for segment in _own_segments(index) if segment["total_size"] > _SHARED_SEGMENT)
    return [segment for segment in large if 0 < segment["active_size"] < _PINNED_BELOW * segment["total_size"]]


def flush_if_short(index: int, request_bytes: int) -> None:
    """As the allocator would, if such a request came next and found no block."""
    if torch.cuda.mem_get_info(index)[0] < request_bytes:
        torch.cuda.empty_cache()


def _own_segments(index: int) -> list[cuda_pools.Segment]:
    own = index, (0, 0), torch.cuda.current_stream(index).cuda_stream
    segments = cuda_pools.segments_of((0, 0))
    return [one for one in segments if (one["device"], tuple(one["segment_pool_id"]), one["stream"]) == own]


def rebuild(index: int, sizes: Iterable[int], needed_bytes: int) -> None:
    """Leaves the cache with the largest of these segments that hold ``needed_bytes``, each grown to share the room.

    Lighter steps then divide them, and the next heavy one finds them ready, even if it is heavier still. After a mere
    flush, lighter steps would fill the device with small segments again. One segment for all would serve more shapes,
    but a single tensor that stays in it would keep all of it from a flush.
    """
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(index)
    room = free - int(_SPARE_SHARE * total)
    chosen: list[int] = []
    for size in sorted(sizes, reverse=True):
        if size >= _OWN_SEGMENT_FROM and sum(chosen) < needed_bytes and sum(chosen) + size <= free - _OWN_SEGMENT_FROM:
            chosen.append(size)
    growth = max(1.0, room / (sum(chosen) or room))
    blocks = []
    try:
        for size in chosen:
            if size * growth + _OWN_SEGMENT_FROM <= torch.cuda.mem_get_info(index)[0]:
                blocks.append(torch.cuda.caching_allocator_alloc(int(size * growth), index))
    finally:
        for block in blocks:
            torch.cuda.caching_allocator_delete(block)

"""Move tensors that have stayed in the reserve, or that keep a large segment from being flushed."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from batchfit._compat import cuda
from batchfit.core.units import MIB
from batchfit.net import cache

_SPARE_BYTES = 22 * MIB  # what a new segment can take beyond its request


def bring_home(index: int, addresses: range) -> None:
    """Between steps. A storage gets a new block, so every view of it follows. What only C++ holds stays."""
    _flush(index)
    for storage in _storages_in([addresses]):
        _move(index, storage)
    torch.cuda.synchronize(index)


def unpin_segments(index: int) -> None:
    """Between steps. Each step's output is placed while the last one lives, so they can hold one segment for ever."""
    _flush(index)
    segments = cache.pinned_segments(index)
    idle = (block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive")
    plugs = []  # or the tensors would move within those segments
    try:
        for count in idle:
            plugs.append(torch.cuda.caching_allocator_alloc(count, index))
        for storage in _storages_in([range(one["address"], one["address"] + one["total_size"]) for one in segments]):
            if _move(index, storage):
                plugs.append(torch.cuda.caching_allocator_alloc(storage.nbytes(), index))  # the gap that it has left
        torch.cuda.synchronize(index)
    finally:
        for plug in plugs:
            torch.cuda.caching_allocator_delete(plug)


def _flush(index: int) -> None:
    torch.cuda.synchronize(index)  # other streams may still be using the blocks
    cuda.clear_cublas_workspaces()  # they cannot be moved, but are made anew
    torch.cuda.empty_cache()


def _move(index: int, storage: torch.UntypedStorage) -> bool:
    can_move = storage.resizable() and storage.nbytes() + _SPARE_BYTES <= torch.cuda.mem_get_info(index)[0]
    if can_move:
        storage.resize_(storage.nbytes())  # which copies, even at the same size
    return can_move


def _storages_in(places: list[range]) -> list[torch.UntypedStorage]:
    storages = {one.data_ptr(): one for one in _storages() if any(one.data_ptr() in place for place in places)}
    return sorted(storages.values(), key=torch.UntypedStorage.nbytes, reverse=True)


def _storages() -> Iterator[torch.UntypedStorage]:
    for tensor in gc.get_objects():
        # Subclasses may wrap others, which are found by themselves.
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # it has no storage, as when it is sparse
                for one in (tensor, tensor.grad if tensor.is_leaf else None):
                    if one is not None and one.is_cuda and (storage := one.untyped_storage()).data_ptr():
                        yield storage

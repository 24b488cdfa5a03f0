"""Recognise the buffer that PyTorch's CUDA reductions take, as for a bias's gradient."""

from batchfit.memory.allocator import LARGEST_SMALL_BLOCK
from batchfit.memory.events import Event


def buffer_counts(events: list[Event]) -> set[int]:
    """Their bytes, which stop growing once the device is busy. Each lives only around a small block of semaphores."""
    return {
        count
        for (block, count), (inner, inner_count), third, fourth in zip(
            events, events[1:], events[2:], events[3:], strict=False
        )
        if count > LARGEST_SMALL_BLOCK >= inner_count > 0 and (third, fourth) == ((inner, 0), (block, 0))
    }

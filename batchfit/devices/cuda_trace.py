"""Record what CUDA's caching allocator is asked for, and ask it again."""

from __future__ import annotations

import itertools

import torch

from batchfit.replay.recording import EARLIER_BLOCK, Event

_MOST_EVENTS = 400_000


class Trace:
    """A recording in progress."""

    def __init__(self, index: int) -> None:
        self._index = index
        torch.cuda.memory._record_memory_history("all", context=None, max_entries=_MOST_EVENTS)
        self._first_event = self._events_ever()

    @staticmethod
    def is_possible() -> bool:
        # Recording is process-wide, and the user may be using it.
        return torch.cuda.get_allocator_backend() == "native" and not torch._C._cuda_isHistoryEnabled()

    def event_count(self) -> int:
        return self._events_ever() - self._first_event

    def stop(self) -> list[Event] | None:
        """None if there were too many to keep."""
        entries = torch.cuda.memory._snapshot()["device_traces"][self._index]
        torch.cuda.memory._record_memory_history(None)
        events: list[Event] = []
        live: dict[int, int] = {}
        blocks = itertools.count()
        for entry in entries:
            if entry["action"] == "alloc":
                live[entry["addr"]] = next(blocks)
                events.append((live[entry["addr"]], entry["size"]))
            elif entry["action"] == "free_requested":
                events.append((live.pop(entry["addr"], EARLIER_BLOCK), 0))
        return events if len(entries) < _MOST_EVENTS else None

    def _events_ever(self) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(self._index)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])


def allocates(events: list[Event], index: int) -> bool:
    """Whether the allocator serves them all. They are freed afterwards."""
    allocate, free = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    stream = torch.cuda.current_stream(index).cuda_stream
    live: dict[int, int] = {}
    try:
        for block, count in events:
            if count:
                live[block] = allocate(count, stream)
            elif block != EARLIER_BLOCK:
                free(live.pop(block))
        return True
    except torch.OutOfMemoryError:
        return False
    finally:
        for address in live.values():
            free(address)

"""Record what CUDA's caching allocator is asked for, and ask it again."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from batchfit.replay.recording import EARLIER_BLOCK, Event

# PyTorch's own entries are bulky, so they are collected whenever its buffer is a fifth full.
_BUFFER_EVENTS = 500_000
_MOST_EVENTS = 4_000_000


class Trace:
    """A recording in progress."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._events: list[Event] | None = []  # None once there are too many to keep
        self._live: dict[int, int] = {}  # blocks by address
        self._first_event = self._collected_up_to = self._events_ever()
        self._record()

    @staticmethod
    def is_possible() -> bool:
        # Recording is process-wide, and the user may be using it.
        return torch.cuda.get_allocator_backend() == "native" and not torch._C._cuda_isHistoryEnabled()

    def event_count(self) -> int:
        now = self._events_ever()
        if now - self._collected_up_to > _BUFFER_EVENTS // 5 and self._events is not None:
            self._collected_up_to = now
            if self.stop() is not None:
                self._record()
        return now - self._first_event

    def stop(self) -> list[Event] | None:
        entries = torch.cuda.memory._snapshot()["device_traces"][self._index]
        torch.cuda.memory._record_memory_history(None)
        events = self._events
        if events is None or len(entries) >= _BUFFER_EVENTS or len(events) + len(entries) > _MOST_EVENTS:
            self._events = None
            return None
        for entry in entries:
            if entry["action"] == "alloc":
                self._live[entry["addr"]] = len(events)
                events.append((len(events), entry["size"]))
            elif entry["action"] == "free_requested":
                events.append((self._live.pop(entry["addr"], EARLIER_BLOCK), 0))
        return events

    def _record(self) -> None:
        torch.cuda.memory._record_memory_history("all", context=None, max_entries=_BUFFER_EVENTS)

    def _events_ever(self) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(self._index)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])


def allocates(events: Iterable[Event], index: int) -> bool:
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

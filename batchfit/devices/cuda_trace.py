"""Record what CUDA's caching allocator is asked for."""

import math

import torch

from batchfit._compat import cuda
from batchfit.memory.trace import EARLIER_BLOCK, Event, NotTracedError

# PyTorch's own entries are bulky, so they are collected whenever its buffer is a fifth full.
_BUFFER_EVENTS = 500_000
_MOST_EVENTS = 4_000_000
# The snapshot leaves these two out, so they are looked for in the text of the settings.
_UNMODELLED_IN_TEXT = ("large_segment_size_mb", "max_non_split_rounding_mb")


class CudaTrace:
    """Records from now until ``stop``."""

    def __init__(self, index: int) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise NotTracedError(f"the allocator is {backend}")
        if cuda.is_recording_history():
            raise NotTracedError("this process is already recording memory history")
        self._index, self.max_split_bytes = index, math.inf
        self._events: list[Event] = []
        self._is_whole = True
        self._live: dict[int, int] = {}  # blocks by address
        self._first_event = self._collected_up_to = self._events_ever()
        cuda.record_history(_BUFFER_EVENTS)

    def event_count(self) -> int:
        now = self._events_ever()
        if now - self._collected_up_to > _BUFFER_EVENTS // 5 and self._is_whole:
            self._collected_up_to = now
            self._collect()
            cuda.record_history(_BUFFER_EVENTS)
        return now - self._first_event

    def stop(self) -> list[Event]:
        self._collect()
        if not self._is_whole:
            raise NotTracedError("there are too many to keep")
        settings = cuda.allocator_settings()  # only now, as the workload may have changed them
        unmodelled = [name for name in _UNMODELLED_IN_TEXT if name in settings["PYTORCH_CUDA_ALLOC_CONF"]]
        unmodelled += ["expandable_segments"] * settings["expandable_segments"]
        unmodelled += ["roundup_power2_divisions"] * any(settings["roundup_power2_divisions"].values())
        if unmodelled:
            raise NotTracedError(f"replays have no model of {unmodelled[0]}")
        if settings["max_split_size"] > 0:
            self.max_split_bytes = settings["max_split_size"]
        return self._events

    def _collect(self) -> None:
        entries, events = cuda.stop_history(self._index), self._events
        self._is_whole &= len(entries) < _BUFFER_EVENTS and len(events) + len(entries) <= _MOST_EVENTS
        for entry in entries if self._is_whole else ():
            if entry["action"] == "alloc":
                self._live[entry["addr"]] = len(events)
                events.append((len(events), entry["size"]))
            elif entry["action"] == "free_requested":
                events.append((self._live.pop(entry["addr"], EARLIER_BLOCK), 0))

    def _events_ever(self) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(self._index)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])

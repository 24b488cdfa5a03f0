"""Record what CUDA's caching allocator is asked for."""

from dataclasses import replace

import torch

from batchfit._compat import cuda
from batchfit.core.allocator_variables import ALLOCATOR_VARIABLE
from batchfit.devices.base import Peak
from batchfit.devices.cudnn_scratch import Entry, peak_without, scratch_entries
from batchfit.memory.allocator import AllocatorRules
from batchfit.memory.events import EARLIER_BLOCK, FLUSH, STREAM_SHIFT, Event
from batchfit.memory.trace import NotTracedError

# PyTorch's own entries are bulky, so they are collected whenever its buffer is a fifth full.
_BUFFER_EVENTS = 500_000
_MOST_EVENTS = 4_000_000  # about half a gigabyte of the host's memory
_COUNTED = ("alloc", "free_completed", "oom")  # each becomes one event
# The snapshot leaves these two out, so they are looked for in the text of the settings.
_UNMODELLED_IN_TEXT = ("large_segment_size_mb", "max_non_split_rounding_mb")
# Before 2.12 the lowest address won a tie, and the driver hands addresses out downwards.
DEFAULT_RULES = AllocatorRules(prefers_newer_segments=torch.__version__ < "2.12")


class CudaTrace:
    """Records from now until ``stop`` or ``close``."""

    def __init__(self, index: int) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise NotTracedError(f"the allocator is {backend}")
        if cuda.is_recording_history():
            raise NotTracedError("this process is already recording memory history")
        self._index = index
        self.rules = DEFAULT_RULES
        self.is_open = True
        self.refused_scratch = 0
        self._events: list[Event] = []
        self._is_whole = True
        self._live: dict[int, int] = {}  # blocks by address
        self._streams = {0: 0}  # their numbers, by their handles
        self._first_event = self._collected_up_to = self._events_ever()
        cuda.record_history(_BUFFER_EVENTS)

    def event_count(self) -> int:
        now = self._events_ever()
        if now - self._collected_up_to > _BUFFER_EVENTS // 5 and self._is_whole:
            self._collect()
        return now - self._first_event

    def peak_without_scratch(self, since_event: int, reserved_bytes: int, tensor_bytes: int) -> Peak | None:
        """None unless ``cudnn.benchmark`` has taken scratch since then."""
        skipped = since_event - (self._collected_up_to - self._first_event)
        entries, scratch = self._collect()
        counted = [index for index, entry in enumerate(entries) if entry["action"] in _COUNTED]
        if not 0 <= skipped < len(counted) or len(entries) >= _BUFFER_EVENTS:
            return None
        start = counted[skipped - 1] + 1 if skipped else 0
        scratch = {index - start for index in scratch if index >= start}
        return peak_without(scratch, entries[start:], reserved_bytes, tensor_bytes) if scratch else None

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._collect()

    def stop(self) -> list[Event]:
        self.close()
        if not self._is_whole:
            raise NotTracedError("there are too many to keep")
        settings = cuda.allocator_settings()  # only now, as the workload may have changed them
        unmodelled = [name for name in _UNMODELLED_IN_TEXT if name in settings[ALLOCATOR_VARIABLE]]
        if settings["expandable_segments"]:
            unmodelled.append("expandable_segments")
        if any(settings["roundup_power2_divisions"].values()):
            unmodelled.append("roundup_power2_divisions")
        if unmodelled:
            raise NotTracedError(f"replays have no model of {unmodelled[0]}")
        if settings["max_split_size"] > 0:
            self.rules = replace(self.rules, max_split_bytes=settings["max_split_size"])
        return self._events

    def _collect(self) -> tuple[list[Entry], set[int]]:
        entries = cuda.stop_history(self._index)
        events = self._events
        self._collected_up_to = self._events_ever()
        if self.is_open:
            cuda.record_history(_BUFFER_EVENTS)
        scratch = scratch_entries(entries) if torch.backends.cudnn.benchmark else set()
        self.refused_scratch += sum(entries[index]["action"] == "oom" for index in scratch)
        self._is_whole &= len(entries) < _BUFFER_EVENTS and len(events) + len(entries) <= _MOST_EVENTS
        for index, entry in enumerate(entries if self._is_whole else ()):
            if index in scratch or entry["action"] == "oom":
                events.append((FLUSH, 0))
            elif entry["action"] == "alloc":
                stream = self._streams.setdefault(entry["stream"], len(self._streams))
                self._live[entry["addr"]] = block = stream << STREAM_SHIFT | len(events)
                events.append((block, entry["size"]))
            elif entry["action"] == "free_completed":  # a block that another stream uses is free only then
                events.append((self._live.pop(entry["addr"], EARLIER_BLOCK), 0))
        return entries, scratch

    def _events_ever(self) -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        return int(stats["active"]["all"]["allocated"] + stats["active"]["all"]["freed"] + stats["num_ooms"])

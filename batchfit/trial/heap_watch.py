"""See which blocks of the CPU's memory a step saves for its backward pass."""

import mmap
from collections import Counter
from collections.abc import Callable

from batchfit.core.heap import SavedBlocks, ShortBatchWaste
from batchfit.core.records import Outcome
from batchfit.core.requests import DataFacts, Failure, TrialRequest
from batchfit.core.units import MIB, format_bytes
from batchfit.devices import glibc
from batchfit.devices.base import Device
from batchfit.report import messages

_LEAST_RISE_BYTES = 8 * MIB  # listing the blocks takes a tenth of a second, so only a clear rise is looked into


class HeapWatch:
    """Keeps those of the backward pass that frees the most."""

    def __init__(self, device: Callable[[], Device]) -> None:
        self._device = device
        self._saved: SavedBlocks | None = None
        self._was_refused = False
        self._most_mapped_bytes, self._most_freed_bytes = glibc.mapped_bytes(), 0
        self._before: set[glibc.Span] = set()

    def before_backward(self, *_: object) -> None:
        mapped = glibc.mapped_bytes() if self._device().spec.kind == "cpu" else 0
        if mapped > self._most_mapped_bytes + max(_LEAST_RISE_BYTES, self._most_freed_bytes / 4):
            self._most_mapped_bytes = mapped
            try:
                self._before = glibc.mapped_blocks()
            except OSError:  # a sandbox may hide the process's own memory
                self._was_refused = True

    def after_backward(self) -> None:
        before, self._before = self._before, set()
        gone = before - glibc.blocks_within(before) if before else set()
        freed = [end - start - mmap.PAGESIZE for start, end in gone]  # a block's header does not follow the size
        if sum(freed) > self._most_freed_bytes:
            self._most_freed_bytes, self._saved = sum(freed), SavedBlocks(Counter(freed), glibc.settled_threshold())

    def waste(self, request: TrialRequest, facts: DataFacts) -> ShortBatchWaste | None:
        if self._saved and facts.length and facts.keeps_last_batch:
            return ShortBatchWaste(self._saved, request.size, facts.length)
        return None

    def failure(
        self, request: TrialRequest, facts: DataFacts, peak_bytes: int | None, cap_bytes: int | None
    ) -> Failure | None:
        """Only a validation fails by it, since a larger size than a probe's has another short batch."""
        waste = self.waste(request, facts) if request.validation else None
        kept = waste.bytes_at(request.size) if waste else 0
        if not (kept and peak_bytes and cap_bytes) or peak_bytes + kept <= cap_bytes:
            return None
        figures = {"kept": format_bytes(kept), "peak": format_bytes(peak_bytes), "cap": format_bytes(cap_bytes)}
        return Failure(Outcome.OUT_OF_MEMORY, messages.HEAP_WOULD_KEEP.format(**figures))

    def warnings(self, facts: DataFacts) -> list[str]:
        return [messages.HEAP_NOT_SEEN] * (self._was_refused and facts.keeps_last_batch)

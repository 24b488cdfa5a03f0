"""See which blocks of the CPU's memory a step saves for its backward pass, and judge what the heap makes of them."""

import mmap
import random
from collections import Counter
from collections.abc import Callable

from batchfit.core.heap import HeapGrowth, SavedBlocks
from batchfit.core.recording import Recording
from batchfit.core.records import Outcome
from batchfit.core.requests import DataFacts, Failure, TrialRequest
from batchfit.core.units import MIB, format_bytes
from batchfit.devices import glibc
from batchfit.devices.base import Device
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.report import messages
from batchfit.trial.model_sizes import ModelSizes, gradient_bytes

_LEAST_RISE_BYTES = 8 * MIB  # listing the blocks takes a tenth of a second, so only a clear rise is looked into
_LEAST_RISE_SHARE = 1 / 16
_DRAWS, _RARE_DRAWS = 200, 4
_WORTH_A_WARNING = 0.1  # of the budget


class HeapWatch:
    """Keeps those of the backward pass that frees the most."""

    def __init__(self, device: Callable[[], Device], sizes: ModelSizes, recording: Recording) -> None:
        self._device, self._sizes, self._recording = device, sizes, recording
        self._saved = SavedBlocks({}, 0)
        self._was_refused = False
        self._most_used_bytes, self._most_free_bytes = glibc.in_use_bytes(), 0
        self._before: tuple[set[glibc.Span], int] | None = None

    def before_backward(self, *_: object) -> None:
        self._before, used = None, glibc.in_use_bytes() if self._is_on_cpu() else 0
        if used > self._most_used_bytes + max(_LEAST_RISE_BYTES, _LEAST_RISE_SHARE * self._saved.total_bytes):
            self._most_used_bytes = used
            try:
                self._before = glibc.mapped_blocks(), used - self._gradient_bytes()
            except OSError:  # a sandbox may hide the process's own memory
                self._was_refused = True

    def after_backward(self) -> None:
        if self._is_on_cpu():
            self._most_free_bytes = max(self._most_free_bytes, glibc.free_heap_bytes())
        if self._before:
            (blocks, used), self._before = self._before, None
            freed = used - (glibc.in_use_bytes() - self._gradient_bytes())
            # A block's header does not follow the size.
            mapped = [end - start - mmap.PAGESIZE for start, end in blocks - glibc.blocks_within(blocks)]
            if freed > self._saved.total_bytes:
                self._saved = SavedBlocks(Counter(mapped), max(0, freed - sum(mapped)))

    def growth(self, request: TrialRequest, facts: DataFacts, shapes: BatchShapes) -> HeapGrowth | None:
        if not self._saved.total_bytes:
            return None
        sizes = {1, *(max(1, round(request.size * 2 ** (half / 2))) for half in range(-6, 11))}
        shares = {size: self._least_share(shapes, size) for size in sizes}
        length = facts.length if facts.keeps_last_batch else None
        return HeapGrowth(self._saved, self._most_free_bytes, request.size, glibc.settled_threshold(), shares, length)

    def warnings(self, growth: HeapGrowth | None, budget_bytes: int | None) -> list[str]:
        added = growth.bytes_at(growth.measured_size) if growth else 0
        if budget_bytes and added > _WORTH_A_WARNING * budget_bytes:
            return [messages.HEAP_NEEDS_ROOM.format(added=format_bytes(added))]
        return [messages.HEAP_NOT_SEEN] * self._was_refused

    def _least_share(self, shapes: BatchShapes, size: int) -> float:
        seen = {step.batch_bytes for step in self._recording.steps}
        # Of a loader that hides its samples, the heaviest batches and some ordinary ones are all that is known.
        if not shapes.shapes_vary or (not shapes.fields and len(seen) == 1 and all(seen)):
            return 1
        chance = random.Random(0)
        drawn = sorted(min(shapes.draw(1 if shapes.is_mixture else size, 0, chance)) for _ in range(_DRAWS))
        return drawn[_RARE_DRAWS]

    def _is_on_cpu(self) -> bool:
        return self._device().spec.kind == "cpu"

    def _gradient_bytes(self) -> int:
        return gradient_bytes(self._sizes.trained_parameters())


def outgrown(
    growth: HeapGrowth | None, request: TrialRequest, peak_bytes: int | None, budget_bytes: int | None
) -> Failure | None:
    """Only a validation fails by it, since a larger size may put less in the heap. The growth may use the margin."""
    added = growth.bytes_at(request.size) if growth and request.validation else 0
    if not (added and peak_bytes and budget_bytes) or peak_bytes + added <= budget_bytes:
        return None
    figures = {"added": format_bytes(added), "peak": format_bytes(peak_bytes), "budget": format_bytes(budget_bytes)}
    return Failure(Outcome.OUT_OF_MEMORY, messages.HEAP_WOULD_GROW.format(**figures))

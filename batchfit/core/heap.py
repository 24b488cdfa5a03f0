"""How much more glibc's heap takes in a long run than in a trial's few steps.

Tensors under the mmap threshold lie in the heap. Small objects that stay land between them, so a freed tensor leaves a
hole that only one of its size or less can use. Where they land is chance. The factors are the most that runs of up to
1,200 steps showed; the growth had ended by then.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

_SAME_SHAPES = 1.3  # of what the heap took in the first steps
_MOST_FOR_SAME_SHAPES = 2.8  # of the tensors in it
_FIRST_STEPS = 2.5  # of those; what it took beyond that has another cause, and does not follow the size
_SIMILAR_SHAPES, _VARIED_SHAPES = 3.1, 4.4  # of the tensors in it; deep stacks of equal layers take the most
_VARIED_FROM = 0.15  # of the worst batch's length
_SHORT_BATCH = 1.5  # of the tensors that only the short last batch puts there
_TEMPORARIES = 2  # beside what the forward pass saved, a layer's gradients in and out


@dataclass(frozen=True)
class SavedBlocks:
    """The blocks that one backward pass freed."""

    mapped: Mapping[int, int]  # counts, by their bytes
    in_heap_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.in_heap_bytes + sum(block * count for block, count in self.mapped.items())


@dataclass
class HeapReading:
    """What a trial saw of the heap. It stays empty on other devices."""

    blocks: SavedBlocks = field(default_factory=lambda: SavedBlocks({}, 0))  # of the backward pass that freed the most
    free_bytes: int = 0
    threshold: int = 0
    was_refused: bool = False  # the system hid the process's own memory


@dataclass(frozen=True)
class HeapGrowth:
    blocks: SavedBlocks
    free_bytes: int  # the most that the heap held unused after a backward pass
    measured_size: int
    threshold: int  # in the real run, smaller blocks lie in the heap
    least_shares: Mapping[int, float]  # from each size on: the shortest batch that comes often, against the worst
    data_length: int | None  # if there is a short last batch

    def bytes_at(self, size: int) -> int:
        scale = size / self.measured_size
        live = self._in_heap(scale)
        taken = min(max(self.free_bytes * scale, live), _FIRST_STEPS * live)
        settled = min(_SAME_SHAPES * taken, _MOST_FOR_SAME_SHAPES * live)
        return int(max(settled + self._short_batch(size), self._varying(size)) - taken)

    def _in_heap(self, scale: float) -> float:
        small = (block * count for block, count in self.blocks.mapped.items() if block * scale <= self.threshold)
        return scale * (self.blocks.in_heap_bytes + sum(small))

    def _varying(self, size: int) -> float:
        """The heap is fullest in a batch whose tensors are just small enough for it."""
        share = self.least_shares[max(start for start in self.least_shares if start <= size)]
        if share == 1:
            return 0
        scale = size / self.measured_size
        least = scale * share**2  # attention goes with the square
        edges = ((self.threshold - 1) / block for block in self.blocks.mapped)
        most = max(map(self._in_heap, [scale, *(edge for edge in edges if least <= edge < scale)]))
        variety = min(1, (1 - share) / _VARIED_FROM)
        return most * (_SIMILAR_SHAPES + variety * (_VARIED_SHAPES - _SIMILAR_SHAPES))

    def _short_batch(self, size: int) -> float:
        full = size / self.measured_size
        short = (self.data_length or 0) % size / self.measured_size
        counts = self.blocks.mapped
        moved = [block for block in counts if block * short <= self.threshold < block * full]
        saved = sum(block * counts[block] for block in moved) + _TEMPORARIES * max(moved, default=0)
        return _SHORT_BATCH * short * saved

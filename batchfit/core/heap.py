"""What glibc's heap can keep after an epoch's short last batch.

A tensor that is mapped apart in a full batch can be small enough for the heap in the short one. Once freed it leaves a
hole that no full batch's tensor fits. How many holes merge or are returned is chance, so all are counted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_TEMPORARIES = 2  # beside what the forward pass saved, a layer's gradients in and out


@dataclass(frozen=True)
class SavedBlocks:
    """The blocks that one backward pass freed."""

    counts: Mapping[int, int]  # by their bytes
    mapped_from_bytes: int  # in the real run, smaller blocks lie in the heap


@dataclass(frozen=True)
class ShortBatchWaste:
    blocks: SavedBlocks
    measured_size: int
    data_length: int

    def bytes_at(self, size: int) -> int:
        full, short = size / self.measured_size, self.data_length % size / self.measured_size
        counts, threshold = self.blocks.counts, self.blocks.mapped_from_bytes
        moved = [block for block in counts if short < full and block * short < threshold <= block * full]
        return int(short * (sum(block * counts[block] for block in moved) + _TEMPORARIES * max(moved, default=0)))

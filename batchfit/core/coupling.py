"""Whether a loss couples the samples of a batch, from the shapes in its graph at several sizes.

At one size, a width or a sequence length can pass for the batch. Only the batch's own axes grow with it.
"""

from collections.abc import Mapping
from typing import NamedTuple

PRODUCT = "a matrix product of two activations"
_MOST_VIEWS = 8  # of one sample. A longer axis holds tokens or pixels
_MOST_VIEWS_AT_ONE_SIZE = 4  # of a sample; with one size seen, a larger multiple may be chance


class Place(NamedTuple):
    """Names the same axes of the same node in every trial."""

    axes: str
    node: str
    depth: int
    ordinal: int


Meetings = dict[Place, tuple[int, ...]]  # the axes' lengths


def couples_samples(by_size: Mapping[int, Meetings]) -> bool:
    """``by_size`` holds the trials that fitted."""
    seen = {size: meetings for size, meetings in by_size.items() if meetings}
    if len(seen) > 1:
        seen.pop(1, None)  # one sample often takes another path, where places name other nodes
    multiples = [_in_batches(meetings, size) for size, meetings in seen.items()]
    if len(multiples) > 1:
        return bool(set.intersection(*multiples))
    found = multiples[0] if multiples else set()
    return any(place.axes == PRODUCT and max(counts) <= _MOST_VIEWS_AT_ONE_SIZE for place, counts in found)


def _in_batches(meetings: Meetings, size: int) -> set[tuple[Place, tuple[int, ...]]]:
    return {
        (place, tuple(length // size for length in lengths))
        for place, lengths in meetings.items()
        if all(length % size == 0 for length in lengths) and 0 < min(lengths) <= _MOST_VIEWS * size
    }

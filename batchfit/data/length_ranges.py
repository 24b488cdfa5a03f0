"""Sort samples into ranges of lengths. ``lengths`` has a row for each sample, and a column for each field."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchfit.core.mixture import Lengths

SizesAt = Callable[[np.ndarray], np.ndarray]  # for each row of lengths, how many such samples fill a batch
_MOST_RANGES = 20  # a validation runs a full step for each
_LAST_BATCH_STEPS = 0.5  # a range's last batch is half empty
_LEAST_GAIN = 0.002  # of an epoch's steps


@dataclass(frozen=True)
class _Box:
    rows: np.ndarray  # its distinct lengths
    counts: np.ndarray
    steps: float
    gain: float = 0.0  # in steps, from its best cut
    lower: np.ndarray | None = None  # the rows on one side of that cut


def choose_bounds(lengths: np.ndarray, sizes_at: SizesAt) -> list[Lengths]:
    """Cuts again and again, wherever that saves the most steps."""
    boxes = [_box(*np.unique(lengths, axis=0, return_counts=True), sizes_at)]
    while len(boxes) < _MOST_RANGES:
        boxes.sort(key=lambda box: box.gain)
        best = boxes[-1]
        if best.lower is None or best.gain <= _LAST_BATCH_STEPS + _LEAST_GAIN * sum(box.steps for box in boxes):
            break
        boxes[-1:] = [_box(best.rows[side], best.counts[side], sizes_at) for side in (best.lower, ~best.lower)]
    return [tuple(map(int, box.rows.max(axis=0))) for box in boxes]


def members_of(lengths: np.ndarray, bounds: Sequence[Lengths]) -> list[np.ndarray]:
    """A sample goes to the first range that holds it."""
    left = np.arange(len(lengths))
    found = []
    for bound in bounds:
        is_held = (lengths[left] <= np.array(bound)).all(axis=1)
        found.append(left[is_held])
        left = left[~is_held]
    return found


def _box(rows: np.ndarray, counts: np.ndarray, sizes_at: SizesAt) -> _Box:
    total = counts.sum()
    whole = float(total / sizes_at(rows.max(axis=0, keepdims=True))[0])
    least = math.inf
    lower = None
    for column in rows.T:
        order = np.argsort(column, kind="stable")
        if not len(cuts := np.flatnonzero(np.diff(column[order]))):
            continue
        below = np.maximum.accumulate(rows[order])[cuts]
        count = np.cumsum(counts[order])[cuts]
        above = np.maximum.accumulate(rows[order][::-1])[::-1][cuts + 1]
        steps = count / sizes_at(below) + (total - count) / sizes_at(above)
        if steps.min() < least:
            least = float(steps.min())
            lower = column <= column[order][cuts[steps.argmin()]]
    return _Box(rows, counts, whole, whole - least, lower)

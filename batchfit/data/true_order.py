"""Data that comes in the same order in every epoch.

The order says which samples can meet, and no more. A few rows added or dropped move every batch's boundaries, so any
run of consecutive samples counts as a batch, and the short last batch shelters none.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchfit.memory.batch_shapes import Batch

_MOST_HEAVIEST = 4  # with more, one batch that joins them is as good, and quicker
_MOST_DROPPED_SHARE = 0.02  # of the rows; it can bring a long sample into the first batches, which place what lasts
_FAR_SHIFTS = 0.4  # the share of runs whose boundaries may fall anywhere
_MOST_KEPT_HEAVY = 32  # of a sampled epoch's batches
_KEPT_BEFORE_HEAVY = 2  # what a heavy batch finds in the cache was left by those before it


@dataclass(frozen=True, eq=False)
class OrderedLengths:
    lengths: np.ndarray  # a row for each sample, and a column for each field
    weights: np.ndarray
    drops_last: bool
    _starts_by_size: dict[int, list[int] | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, columns: list[tuple[int, ...]], shape_numbers: Sequence[int], weights: Sequence[float], drops_last: bool
    ) -> OrderedLengths:
        """``columns`` has each field's lengths, by the number of a sample's shape."""
        return cls(np.array(columns, dtype=np.int64).T[np.asarray(shape_numbers)], np.asarray(weights), drops_last)

    def shifted(self, size: int, fills_last: bool, chance: random.Random) -> OrderedLengths:
        """The data after a small edit: rows added or dropped at its front, and perhaps a batch's worth at its end."""
        count = len(self.lengths)
        few = max(1, int(_MOST_DROPPED_SHARE * count))
        # What a size risks changes with every row, so most runs stay near the data as it is.
        offset = chance.randrange(-max(size, few), size) if chance.random() < _FAR_SHIFTS else -chance.randint(1, few)
        # The heaviest sample stays, as a run without it would show nothing.
        dropped = min(max(0, -offset), int(self.weights.argmax()))
        usual = np.argpartition(self.weights, count // 2)[count // 2]
        added_before = np.full(max(0, offset), usual)
        added_after = np.full(size + chance.randrange(size) if fills_last else 0, usual)
        rows = np.concatenate([added_before, np.arange(dropped, count), added_after])
        return OrderedLengths(self.lengths[rows], self.weights[rows], self.drops_last)

    def epoch(self, size: int, most: int, chance: random.Random) -> list[Batch]:
        longest = self._longest_in_batches(size)
        if (count := len(longest)) <= most:
            return self._batches(size, longest, range(count))
        heavy = [*_unsurpassed(longest[: len(self.lengths) // size], _MOST_KEPT_HEAVY), count - 1]
        kept = {max(0, number - back) for number in heavy for back in range(_KEPT_BEFORE_HEAVY + 1)}
        return self._batches(size, longest, sorted({0, *kept, *chance.sample(range(count), max(0, most - len(kept)))}))

    def first(self, size: int, count: int, chance: random.Random) -> list[Batch]:
        longest = self._longest_in_batches(size)
        return self._batches(size, longest, [number % len(longest) for number in range(count)])

    def heaviest(self, size: int) -> list[Batch]:
        starts = self.heaviest_starts(size)
        runs = [self.lengths] if starts is None else [self.lengths[start : start + size] for start in starts]
        return [Batch(min(size, len(run)), tuple(map(int, run.max(axis=0)))) for run in runs]

    def heaviest_starts(self, size: int) -> list[int] | None:
        """Where the full batches begin that no other outdoes in every field, and the one with the most in all.

        None if there are too many of them.
        """
        if size not in self._starts_by_size:
            width = min(size, len(self.lengths))
            sums = np.concatenate([[0.0], np.cumsum(self.weights, dtype=np.float64)])
            # The fullest come first, so that they stand for all that have the same lengths.
            by_total = np.argsort(sums[:-width] - sums[width:], kind="stable")
            longest = _sliding_maxima(self.lengths, width)[by_total]
            starts = sorted({int(by_total[row]) for row in (0, *_unsurpassed(longest, _MOST_HEAVIEST + 1))})
            self._starts_by_size[size] = starts if len(starts) <= _MOST_HEAVIEST else None
        return self._starts_by_size[size]

    def _longest_in_batches(self, size: int) -> np.ndarray:
        longest = np.maximum.reduceat(self.lengths, np.arange(0, len(self.lengths), size))
        return longest[: max(1, len(self.lengths) // size)] if self.drops_last else longest

    def _batches(self, size: int, longest: np.ndarray, numbers: Iterable[int]) -> list[Batch]:
        return [Batch(min(size, len(self.lengths) - size * n), tuple(map(int, longest[n]))) for n in numbers]


def _sliding_maxima(rows: np.ndarray, width: int) -> np.ndarray:
    """For each start, the maxima of that many rows. The reach doubles in each round."""
    reach = 1
    while reach < width:
        step = min(reach, width - reach)
        rows = np.maximum(rows[:-step], rows[step:])
        reach += step
    return rows


def _unsurpassed(rows: np.ndarray, most: int) -> list[int]:
    """The positions of the rows that no other equals or outdoes in every column. Of equal rows, the first."""
    left = np.arange(len(rows))
    found = list[int]()
    while len(left) and len(found) < most:
        found.append(int(left[rows[left].sum(axis=1).argmax()]))
        left = left[(rows[left] > rows[found[-1]]).any(axis=1)]
    return found

"""Data that comes in the same order in every epoch: its batches at any size are known."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from batchfit.memory.batch_shapes import Batch

_MOST_HEAVIEST = 4  # with more, one batch that joins them is as good, and quicker


@dataclass(frozen=True, eq=False)
class OrderedLengths:
    lengths: np.ndarray  # a row for each sample, and a column for each field
    weights: np.ndarray
    drops_last: bool

    def epoch(self, size: int, most: int, chance: random.Random) -> list[Batch]:
        longest = self._longest(size)
        if (count := len(longest)) <= most:
            return self._batches(size, longest, range(count))
        # What a heavy batch finds in the cache was left by those before it.
        kept = {max(0, heavy - back) for heavy in (*self._front(size, longest), count - 1) for back in range(3)}
        return self._batches(size, longest, sorted({0, *kept, *chance.sample(range(count), max(0, most - len(kept)))}))

    def first(self, size: int, count: int) -> list[Batch]:
        longest = self._longest(size)
        return self._batches(size, longest, [number % len(longest) for number in range(count)])

    def heaviest(self, size: int) -> list[Batch]:
        longest = self._longest(size)
        if (numbers := self.heaviest_numbers(size)) is None:
            return [Batch(size, tuple(map(int, self.lengths.max(axis=0))))]
        return self._batches(size, longest, numbers)

    def heaviest_numbers(self, size: int, fills_last: bool = False) -> list[int] | None:
        """Of the batches that no other outdoes in every field, and of the one with the most in all."""
        totals = np.add.reduceat(self.weights.astype(np.float64), np.arange(0, len(self.weights), size))
        longest = self._longest(size)
        numbers = sorted({*self._front(size, longest, fills_last), int(totals[: len(longest)].argmax())})
        return numbers if len(numbers) <= _MOST_HEAVIEST else None

    def _longest(self, size: int) -> np.ndarray:
        longest = np.maximum.reduceat(self.lengths, np.arange(0, len(self.lengths), size))
        return longest[: max(1, len(self.lengths) // size)] if self.drops_last else longest

    def _front(self, size: int, longest: np.ndarray, fills_last: bool = False) -> list[int]:
        samples = np.minimum(size, len(self.lengths) - size * np.arange(len(longest)))
        left, front = np.arange(len(longest)), list[int]()
        shapes = np.column_stack([longest, samples * (not fills_last)])
        while len(left) and len(front) <= 8 * _MOST_HEAVIEST:
            front.append(int(left[shapes[left].sum(axis=1).argmax()]))
            left = left[(shapes[left] > shapes[front[-1]]).any(axis=1)]
        return front

    def _batches(self, size: int, longest: np.ndarray, numbers: Iterable[int]) -> list[Batch]:
        return [Batch(min(size, len(self.lengths) - size * n), tuple(map(int, longest[n]))) for n in numbers]

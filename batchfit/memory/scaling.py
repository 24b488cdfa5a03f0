"""How each allocation of a step follows the batch: its samples, and the padded length of each of its fields.

Steps make the same allocations in the same order, so batches of different shapes show the power of each length.
"""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from functools import cache

from batchfit.memory.batch_shapes import Batch

Event = tuple[int, int]
Powers = tuple[int, ...]  # of the samples, and of each length
_LOOKAHEAD, _RUN = 32, 4  # allocations to look past, and those that must then agree
_TIE = 0.002  # in the logarithm of a size


class Scaling:
    def __init__(self, parts: Sequence[tuple[list[Event], Batch]], fixed_counts: Container[int]) -> None:
        """``parts`` are one loop's micro-batches. ``fixed_counts`` are the weights' sizes, which follow nothing."""
        self._batches = {id(events): batch for events, batch in parts}
        self._powers: dict[int, list[Powers]] = {}  # by block: all that explain it equally well
        allocations = [([event for event in events if event[1]], batch) for events, batch in parts]
        heaviest, its_batch = max(reversed(allocations), key=lambda one: one[1].samples * sum(one[1].lengths))
        # Each of the heaviest part's allocations, with the same one in the other parts; then those that it lacks.
        same: list[list[tuple[Event, Batch]]] = [[] for _ in heaviest]
        for events, batch in allocations:
            factors = {_factor(powers, its_batch, batch) for powers in _all_powers(len(batch.lengths), (0, 1))}
            for event, index in zip(events, _aligned(events, heaviest, factors), strict=True):
                if index is None:
                    same.append([])
                same[-1 if index is None else index].append((event, batch))
        explain = cache(lambda counts, batches: _explanations(counts, batches, fixed_counts))
        for seen in same:
            options = explain(tuple(count for (_, count), _ in seen), tuple(batch for _, batch in seen))
            if len(seen) == 1 < len(parts):  # scratch space, or what is made once
                options = [(options[0][0], *[0] * len(its_batch.lengths))]
            self._powers |= {block: options for (block, _), _ in seen}

    def batches(self) -> list[Batch]:
        return list(self._batches.values())

    def scaled(self, part: list[Event], batch: Batch, seed: int) -> list[Event]:
        """The seed decides between explanations."""
        traced, powers = self._batches[id(part)], self._powers
        factor = cache(lambda chosen: _factor(chosen, traced, batch))

        def scale(block: int, count: int) -> int:
            options = powers[block]
            chosen = options[hash((count // (count & -count), seed)) % len(options)] if options[1:] else options[0]
            return max(1, round(count * factor(chosen)))

        return [(block, count and scale(block, count)) for block, count in part]


def _aligned(events: list[Event], others: list[Event], factors: set[float]) -> Iterator[int | None]:
    """Where each allocation stands among the others. Kernels take scratch space at some shapes and not at others."""
    is_scaled = cache(lambda count, other: any(abs(other * factor / count - 1) < _TIE for factor in factors))

    def agree(position: int, index: int, length: int) -> bool:
        pairs = zip(events[position : position + length], others[index : index + length], strict=False)
        return index < len(others) and all(is_scaled(count, other) for (_, count), (_, other) in pairs)

    index = 0
    for position in range(len(events)):
        ahead = (at for at in range(index + 1, index + _LOOKAHEAD) if agree(position, at, _RUN))
        if (found := index if agree(position, index, 1) else next(ahead, None)) is not None:
            index = found + 1
        yield found


def _all_powers(fields: int, of_samples: Sequence[int]) -> Iterator[Powers]:
    return itertools.product(of_samples, *[range(3)] * fields)


def _factor(powers: Powers, traced: Batch, batch: Batch) -> float:
    pairs = zip((batch.samples, *batch.lengths), (traced.samples, *traced.lengths), powers, strict=True)
    return math.prod((new / old) ** power for new, old, power in pairs)


def _explanations(counts: Sequence[int], batches: Sequence[Batch], fixed_counts: Container[int]) -> list[Powers]:
    seen, none = list(zip(counts, batches, strict=True)), (0,) * (len(batches[0].lengths) + 1)
    if all(count in fixed_counts for count in counts) and len(set(counts)) == 1:
        return [none]
    per_sample = int(all(count % batch.samples == 0 for count, batch in seen))
    errors = {
        powers: max(abs(math.log(counts[0] * _factor(powers, batches[0], batch) / count)) for count, batch in seen)
        for powers in _all_powers(len(none) - 1, [per_sample])
    }

    def rank(powers: Powers) -> tuple[bool, int, int]:
        """Where the batches cannot tell: a tensor with a row for each sample mostly has one length too."""
        unit = _factor(powers, Batch(1, (1,) * (len(none) - 1)), batches[0])
        return counts[0] % round(unit) != 0, abs(sum(powers[1:]) - per_sample), sum(powers)

    best = [powers for powers, error in errors.items() if error <= min(errors.values()) + _TIE]
    return [powers for powers in best if rank(powers) == min(map(rank, best))]

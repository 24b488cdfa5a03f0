"""How each allocation of a step follows the batch: its samples, and the padded length of each of its fields.

Steps make the same allocations in the same order, so batches of different shapes show the power of each length.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import cache

from batchfit.memory.batch_shapes import Batch

Event = tuple[int, int]
Powers = tuple[int, ...]  # of the samples, and of each length
_TIE = 0.002  # in the logarithm of a size


class Scaling:
    def __init__(self, parts: Sequence[tuple[list[Event], Batch]], fixed_counts: Container[int]) -> None:
        """``parts`` are one loop's micro-batches. ``fixed_counts`` are the weights' sizes, which follow nothing."""
        self._batches = {id(events): batch for events, batch in parts}
        self._powers: dict[int, list[Powers]] = {}  # by block: all that explain it equally well
        alike: dict[int, list[tuple[list[Event], Batch]]] = defaultdict(list)
        for events, batch in parts:
            allocations = [event for event in events if event[1]]
            alike[len(allocations)].append((allocations, batch))
        explain = cache(lambda counts, batches: _explanations(counts, batches, fixed_counts))
        usual, *others = sorted(alike.values(), key=lambda group: -len({batch for _, batch in group}) - len(group))
        self._learn(usual, explain)
        for allocations, batch in itertools.chain.from_iterable(others):
            # A first step also makes what is made once, so its blocks are recognised by their sizes.
            by_count = {
                round(count * _factor(self._powers[block][0], usual[0][1], batch)): self._powers[block]
                for block, count in usual[0][0]
            }
            self._powers |= {block: by_count.get(count) or explain((count,), (batch,)) for block, count in allocations}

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

    def _learn(self, group: list[tuple[list[Event], Batch]], explain: Callable[..., list[Powers]]) -> None:
        batches = tuple(batch for _, batch in group)
        for same in zip(*(allocations for allocations, _ in group), strict=True):
            options = explain(tuple(count for _, count in same), batches)
            self._powers |= {block: options for block, _ in same}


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
        for lengths in itertools.product(range(3), repeat=len(none) - 1)
        for powers in [(per_sample, *lengths)]
    }

    def rank(powers: Powers) -> tuple[bool, int, int]:
        """Where the batches cannot tell: a tensor with a row for each sample mostly has one length too."""
        unit = _factor(powers, Batch(1, (1,) * (len(none) - 1)), batches[0])
        return counts[0] % round(unit) != 0, abs(sum(powers[1:]) - per_sample), sum(powers)

    best = [powers for powers, error in errors.items() if error <= min(errors.values()) + _TIE]
    return [powers for powers in best if rank(powers) == min(map(rank, best))]

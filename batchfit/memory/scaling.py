"""How each allocation of a step follows the batch: its samples, and the padded length of each of its fields.

Steps make the same allocations in the same order, so batches of different shapes show the power of each length.
"""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from batchfit.memory.batch_shapes import Batch
from batchfit.memory.events import Event

Powers = tuple[int, ...]  # of the samples, and of each length
_BEHIND = 60  # allocations
_LEAST_MATCHED = 0.85  # of the allocations; with fewer, sizes follow something other than the shapes
_TIE = 0.002  # in the logarithm of a size


class _Kinds(NamedTuple):
    """A part has thousands of events, but only a few dozen kinds of them to scale."""

    blocks: list[int]
    numbers: list[int]  # of each event's kind
    kinds: list[tuple[int, tuple[Powers, ...]]]  # bytes, and their explanations


class Scaling:
    def __init__(self, parts: Sequence[tuple[list[Event], Batch]], fixed_counts: Container[int]) -> None:
        """``parts`` are one loop's micro-batches. ``fixed_counts`` are the weights' sizes, which follow nothing."""
        self._batches = {id(events): batch for events, batch in parts}
        self._powers: dict[int, list[Powers]] = {}  # by block: all that explain it equally well
        self._kinds_by_part: dict[int, _Kinds] = {}
        self.is_sound = True  # not so where sizes follow the data's values, as in a mixture of experts
        allocations = [([event for event in events if event[1]], batch) for events, batch in parts]
        heaviest, its_batch = max(reversed(allocations), key=lambda one: one[1].samples * sum(one[1].lengths))
        # Each of the heaviest part's allocations, with the same one in the other parts; then those that it lacks.
        same: list[list[tuple[Event, Batch]]] = [[] for _ in heaviest]
        # The first part also makes the optimizer's state, and the heaviest takes scratch space of its own.
        in_every_part = min(len(events) for events, _ in allocations)
        for events, batch in allocations:
            factors = {_factor(powers, its_batch, batch) for powers in _all_powers(len(batch.lengths), (0, 1))}
            places = _aligned(events, heaviest, factors)
            self.is_sound &= len(places) - places.count(None) >= _LEAST_MATCHED * in_every_part
            for event, index in zip(events, places, strict=True):
                if index is None:
                    same.append([])
                same[-1 if index is None else index].append((event, batch))
        all_lengths = {batch.lengths for _, batch in parts}
        explain = cache(lambda counts, batches: _explanations(counts, batches, fixed_counts))
        for seen in same:
            options = explain(tuple(count for (_, count), _ in seen), tuple(batch for _, batch in seen))
            # Scratch space, or what is made once.
            if len(seen) == 1 < len(parts) or len({batch.lengths for _, batch in seen}) == 1 < len(all_lengths):
                options = [(options[0][0], *[0] * len(its_batch.lengths))]
            self._powers |= {block: options for (block, _), _ in seen}

    def distance(self, part: list[Event], batch: Batch) -> float:
        traced = self._batches[id(part)]
        return sum(abs(math.log(new / old)) for new, old in zip(batch.lengths, traced.lengths, strict=True))

    def scaled(self, part: list[Event], batch: Batch, seed: int) -> list[Event]:
        """The seed decides between explanations."""
        traced = self._batches[id(part)]
        factor = cache(lambda chosen: _factor(chosen, traced, batch))

        def scale(count: int, options: Sequence[Powers]) -> int:
            chosen = options[hash((count // (count & -count), seed)) % len(options)] if options[1:] else options[0]
            return max(1, round(count * factor(chosen)))

        blocks, numbers, kinds = self._kinds(part)
        counts = [count and scale(count, options) for count, options in kinds]
        return list(zip(blocks, map(counts.__getitem__, numbers), strict=True))

    def _kinds(self, part: list[Event]) -> _Kinds:
        if id(part) not in self._kinds_by_part:
            kinds: dict[tuple[int, tuple[Powers, ...]], int] = {}
            keys = ((count, tuple(self._powers[block]) if count else ()) for block, count in part)
            numbers = [kinds.setdefault(key, len(kinds)) for key in keys]
            self._kinds_by_part[id(part)] = _Kinds([block for block, _ in part], numbers, list(kinds))
        return self._kinds_by_part[id(part)]


def _aligned(events: list[Event], others: list[Event], factors: set[float]) -> list[int | None]:
    """Where each allocation stands among the others. Kernels take scratch space at some shapes and not at others.

    As in a diff, it leaves out as few as it can. Paths that have fallen far behind are given up.
    """
    is_scaled = cache(lambda count, other: any(abs(other * factor / count - 1) < _TIE for factor in factors))
    # By its shift, each path's place in ``events``, and its runs of matches as a chain, the latest first.
    paths: dict[int, tuple[int, Any]] = {0: (0, None)}
    while True:
        for shift, (start, runs) in paths.items():
            end = start
            last = min(len(events), len(others) - shift)
            while end < last and is_scaled(events[end][1], others[end + shift][1]):
                end += 1
            paths[shift] = end, (runs := (start, end, shift, runs))
            if end >= last:
                found: list[int | None] = [None] * len(events)
                while runs:
                    start, end, shift, runs = runs
                    found[start:end] = range(start + shift, end + shift)
                return found
        furthest = max(2 * end + shift for shift, (end, _) in paths.items())
        kept = [(shift, *path) for shift, path in paths.items() if 2 * path[0] + shift > furthest - _BEHIND]
        paths = {}
        for shift, end, runs in kept:
            for new_shift, start in ((shift - 1, end + 1), (shift + 1, end)):
                if start > paths.get(new_shift, (-1,))[0]:
                    paths[new_shift] = start, runs


def _all_powers(fields: int, of_samples: Sequence[int]) -> Iterator[Powers]:
    return itertools.product(of_samples, *[range(3)] * fields)


def _factor(powers: Powers, traced: Batch, batch: Batch) -> float:
    pairs = zip((batch.samples, *batch.lengths), (traced.samples, *traced.lengths), powers, strict=True)
    return math.prod((new / old) ** power for new, old, power in pairs)


def _explanations(counts: Sequence[int], batches: Sequence[Batch], fixed_counts: Container[int]) -> list[Powers]:
    seen = list(zip(counts, batches, strict=True))
    none = (0,) * (len(batches[0].lengths) + 1)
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

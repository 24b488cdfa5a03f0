"""Batches whose size follows the length of their samples."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Lengths = tuple[int, ...]  # one for each field whose length varies


@dataclass(frozen=True)
class LengthRange:
    """The samples that are no longer than ``lengths`` in any field, and that no earlier range holds."""

    lengths: Lengths
    batch_size: int
    samples: int


@dataclass(frozen=True)
class Mixture:
    """Ranges whose sizes rise and fall together, in proportion to a trial's size. The costliest comes last."""

    bounds: tuple[Lengths, ...]
    shares: tuple[float, ...]  # of the trial's size
    counts: tuple[int, ...]  # of samples
    ceiling: int
    floor: int = 1
    multiple: int = 1

    def sizes(self, scale: int) -> list[int]:
        return [min(count, size) for count, size in zip(self.counts, self.full_sizes(scale), strict=True)]

    def full_sizes(self, scale: int) -> list[int]:
        """As if each range had the samples to fill a batch."""
        sizes = (min(self.ceiling, int(share * scale + 1e-9)) for share in self.shares)
        return [max(self.floor, size // self.multiple * self.multiple) for size in sizes]

    def token_budget(self, scale: int) -> int:
        return min(size * max(1, sum(bound)) for size, bound in zip(self.full_sizes(scale), self.bounds, strict=True))

    def evaluation_size(self, scale: int) -> int:
        return min(self.full_sizes(scale)[-1], max(self.floor, sum(self.counts)))


def epoch_batches(
    members: Iterable[Sequence[int]], sizes: Iterable[int], chance: random.Random | None
) -> list[list[int]]:
    """Each sample once. ``members`` has each range's samples. Without ``chance``, the data's order is kept."""
    found = []
    for keys, size in zip(members, sizes, strict=True):
        order = chance.sample(keys, len(keys)) if chance else list(keys)
        made = [order[start : start + size] for start in range(0, len(order), size)]
        if size > 2 and len(made) > 1 and len(made[-1]) == 1:  # BatchNorm refuses a lone sample
            made[-1].insert(0, made[-2].pop())
        found += made
    return chance.sample(found, len(found)) if chance else sorted(found)

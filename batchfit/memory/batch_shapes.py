"""How the batches of a real epoch differ from the worst one."""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_SAME_COST = 1.04
_HARDLY_EVER = 0.001  # of the batches


class Batch(NamedTuple):
    samples: int
    lengths: tuple[int, ...]  # to which its fields are padded


class TrueOrder(Protocol):
    """The batches of data that comes in the same order in every epoch."""

    def shifted(self, size: int, fills_last: bool, chance: random.Random) -> TrueOrder:
        """With the batches' boundaries elsewhere. With ``fills_last``, every sample is in a full batch."""

    def epoch(self, size: int, most: int, chance: random.Random) -> list[Batch]:
        """At most about that many of them, the heaviest among them, in their order."""

    def first(self, size: int, count: int, chance: random.Random) -> list[Batch]: ...

    def heaviest(self, size: int) -> list[Batch]:
        """Full batches, wherever the boundaries fall."""


@dataclass(frozen=True)
class FieldLengths:
    """The lengths that one field of the samples takes."""

    shares: tuple[float, ...]  # of the longest, ascending
    samples_up_to: tuple[int, ...]
    longest: int

    @classmethod
    def of(cls, samples_by_length: Mapping[int, int]) -> FieldLengths:
        lengths = sorted(samples_by_length)
        counts = itertools.accumulate(samples_by_length[length] for length in lengths)
        return cls(tuple(length / lengths[-1] for length in lengths), tuple(counts), lengths[-1])

    def padded_lengths(self, samples: int) -> int:
        """How many lengths batches of so many are padded to, but for the shortest, which hardly ever come."""
        return sum((count / self.samples_up_to[-1]) ** samples >= _HARDLY_EVER for count in self.samples_up_to)

    def longest_among(self, samples: int, chance: random.Random) -> float:
        rank = self.samples_up_to[-1] * chance.random() ** (1 / samples)
        return self.shares[bisect.bisect_left(self.samples_up_to, rank)]


@dataclass(frozen=True)
class BatchShapes:
    """Of training, or of evaluation."""

    shapes_vary: bool = False
    fields: tuple[FieldLengths, ...] = ()  # those that vary; none are known if the loader hides its samples
    shuffled: bool = True
    fixed_order: bool = False  # every run has the same batches
    length: int | None = None  # None if there is no short last batch
    axes: tuple[tuple[str, int], ...] = ()  # where a batch shows each field's length, if that is known
    true_order: TrueOrder | None = None
    record_shares: tuple[float, ...] = ()  # the batches that outdo all before them in an epoch, against the worst
    is_mixture: bool = False  # of ranges of lengths; its ``true_order`` draws their batches at random
    size_share: float = 1.0  # its batches' size, against the trial's
    cost_shares: tuple[float, ...] = ()  # of the widest step's, where the loop draws them or only batches were seen
    hidden_fields: tuple[FieldLengths, ...] = ()  # the costs were seen with their longest samples
    has_rare_draws: bool = False  # the loop's random numbers make some steps heavier

    def with_drawn_costs(self, shares: tuple[float, ...]) -> BatchShapes:
        """Then a batch's own lengths no longer say what its step takes."""
        return BatchShapes(shapes_vary=True, length=self.length, cost_shares=shares, hidden_fields=self.fields)

    def read(self, samples: int, extents: Mapping[tuple[str, int], int]) -> Batch | None:
        """None unless its fields are padded to their longest sample: a packed one is longer than any."""
        lengths = tuple(extents.get(axis, 0) for axis in self.axes)
        is_padded = all(0 < length <= field.longest for length, field in zip(lengths, self.fields, strict=False))
        return Batch(samples, lengths) if lengths and is_padded else None

    def last_batch(self, size: int) -> int:
        return (self.length % size if self.length else 0) or size

    def draw(self, size: int, least: float, chance: random.Random, among: int = 1) -> list[float]:
        """The heaviest ``among`` random batches: its lengths as shares of the worst one's, and not under ``least``."""
        if self.cost_shares:
            return [self._drawn_cost(size, chance, among)]
        if not self.fields:
            return [least + (1 - least) * chance.random() ** (1 / among)]
        # In sorted or grouped data, a batch is hardly longer than any one of its samples.
        samples = size if self.shuffled else chance.choice((1, size))
        return [max(least, field.longest_among(samples * among, chance)) for field in self.fields]

    def _drawn_cost(self, size: int, chance: random.Random, among: int) -> float:
        """At the lowest cost, the longest samples have hidden the draw, and a real batch can be as light as its own."""
        share = max(chance.choices(self.cost_shares, k=among))
        if not self.hidden_fields or share > _SAME_COST * min(self.cost_shares):
            return share
        own = max(field.longest_among(size * among, chance) for field in self.hidden_fields)
        return share * chance.choice((own, chance.uniform(own, 1)))

    def draw_batch(self, size: int, chance: random.Random, among: int = 1) -> Batch:
        size = max(1, round(size * self.size_share))
        return self.batch_at(size, self.draw(size, 0, chance, among))

    def batch_at(self, size: int, shares: Sequence[float]) -> Batch:
        pairs = zip(shares, self.fields, strict=True)
        return Batch(size, tuple(max(1, round(share * field.longest)) for share, field in pairs))

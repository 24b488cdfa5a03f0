"""The batches of a mixture of ranges: real ones for a trial, and their shapes for replays."""

import random
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch.utils.data import DataLoader

from batchfit.core.mixture import Mixture, epoch_batches
from batchfit.data import loaders
from batchfit.data.length_ranges import members_of
from batchfit.data.one_shot import batches_of
from batchfit.data.scan import Scan
from batchfit.data.source import BatchSource
from batchfit.memory.batch_shapes import Batch

_MOST_DRAWN = 64  # for an epoch of a replay; drawing a batch takes longer than replaying a small model's step


@dataclass(frozen=True, eq=False)
class MixedOrder:
    """Its sizes are a trial's, from which the mixture derives each range's own."""

    lengths: np.ndarray
    weights: np.ndarray
    mixture: Mixture

    @classmethod
    def of(cls, scan: Scan, mixture: Mixture) -> "MixedOrder":
        if order := scan.true_order:
            return cls(order.lengths, order.weights, mixture)
        return cls(np.zeros((scan.length or 0, 0), dtype=np.int64), np.zeros(scan.length or 0), mixture)

    @cached_property
    def members(self) -> list[np.ndarray]:
        return members_of(self.lengths, self.mixture.bounds)

    def heaviest_keys(self, size: int) -> list[list[int]]:
        """For each range, its longest sample of every field and then its heaviest. A probe may repeat them."""
        found = []
        for keys, count in zip(self.members, self.mixture.sizes(size), strict=True):
            by_weight = keys[np.argsort(-self.weights[keys], kind="stable")]
            longest = list(dict.fromkeys(by_weight[self.lengths[by_weight].argmax(axis=0)].tolist()))
            for leaders in [longest] if len(longest) <= count else [[key] for key in longest]:
                found.append(np.resize(list(dict.fromkeys([*leaders, *by_weight[:count].tolist()])), count).tolist())
        random.Random(0).shuffle(found)  # in their own order, the outputs that steps keep could read as growth
        return found

    def shifted(self, size: int, fills_last: bool, chance: random.Random) -> "MixedOrder":
        return self  # its batches are drawn at random already

    def heaviest(self, size: int) -> list[Batch]:
        return list(map(self._shape, self.heaviest_keys(size)))

    def first(self, size: int, count: int, chance: random.Random) -> list[Batch]:
        """Drawn as an epoch would draw them, except that ranges of few batches come up more often."""
        sizes = self.mixture.sizes(size)
        steps = [len(keys) / own for keys, own in zip(self.members, sizes, strict=True)]
        odds = [own + sum(steps) / len(steps) for own in steps]
        found = []
        for number in chance.choices(range(len(sizes)), odds, k=count):
            keys = self.members[number]
            own = sizes[number]
            is_last = chance.random() * steps[number] < 0.5
            found.append(self._shape(keys[chance.sample(range(len(keys)), (is_last and len(keys) % own) or own)]))
        return found

    def epoch(self, size: int, most: int, chance: random.Random) -> list[Batch]:
        return self.first(size, min(most, _MOST_DRAWN), chance)

    def _shape(self, keys: np.ndarray | list[int]) -> Batch:
        return Batch(len(keys), tuple(map(int, self.lengths[keys].max(axis=0))))


class MixedSource(BatchSource):
    """With ``only_worst``, as in a probe, the ordinary batches are the worst ones too."""

    sizes_vary = True

    def __init__(self, loader: DataLoader, scan: Scan, order: MixedOrder, size: int, only_worst: bool) -> None:
        self._worst_keys = order.heaviest_keys(size)
        members = (keys.tolist() for keys in order.members)
        self._keys = (
            self._worst_keys if only_worst else epoch_batches(members, order.mixture.sizes(size), random.Random(0))
        )
        self._loader = loaders.altered(loader, batch_size=None, batch_sampler=self._keys)
        super().__init__(self._loader, scan, size)

    def _full_batches(self) -> Generator[object, None, None]:
        while True:
            for keys, batch in zip(self._keys, batches_of(self._loader), strict=False):
                self.last_samples = len(keys)
                yield batch

    def _worst(self) -> list[Callable[[], object]]:
        return [partial(self._batch_of, self._loader, keys) for keys in self._worst_keys]

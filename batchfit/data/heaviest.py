"""Keep the heaviest samples seen, field by field, and compose the worst batch from them."""

import copy
import heapq
import io
import itertools
import math
import operator
import pickle
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from batchfit.data.batches import Axis
from batchfit.data.numpy_if_present import NumpyArray

try:  # in a worker, the classes of the caller's main module cannot be imported by name
    from cloudpickle import Pickler
except ImportError:  # in a program they can
    from pickle import Pickler

# How samples meet in a batch: in a fixed order, at random, or by a rule that may put all the heaviest together.
Order = Literal["fixed", "random", "any"]

_BUCKET_RATIO = 1.15  # between two kept samples' weights; a mix of two makes up any mean
_BINS = 1024  # of weights; rounding up to one adds a thousandth of their spread
# The chance, for each batch of a shuffled run, that it is heavier than the one that trials run.
_ACCEPTED_RISK = 1e-9


@dataclass(frozen=True)
class SavedSample:
    """A sample as it was read: reading its index again could give another augmentation."""

    weight: int
    shapes: str
    position: int
    pickled: bytes | None  # None if it cannot be pickled, and must be read again
    key: object = None

    def load(self, dataset: torch.utils.data.Dataset) -> object:
        return dataset[self.key] if self.pickled is None else pickle.loads(self.pickled)


@dataclass
class Heaviest:
    per_field: int = 1
    champions: dict[Axis, list[tuple[int, SavedSample]]] = field(default_factory=dict)
    by_weight: dict[int, SavedSample] = field(default_factory=dict)  # one sample of every rough weight, to fill batches

    def offer(self, lengths: dict[Axis, int], weight: int, keep: Callable[[], SavedSample]) -> SavedSample | None:
        """Keep the sample, and return it, if it sets a record."""
        records = [
            axis
            for axis, length in lengths.items()
            if (best := self.champions.get(axis)) is None
            or length > best[-1][0]
            or (len(best) < self.per_field and length < best[-1][0])
        ]
        bucket = int(math.log(weight + 1, _BUCKET_RATIO))
        if not records and bucket in self.by_weight:
            return None
        saved = keep()
        self.by_weight.setdefault(bucket, saved)
        for axis in records:
            best = [*self.champions.get(axis, []), (lengths[axis], saved)]
            self.champions[axis] = sorted(best, key=lambda entry: -entry[0])[: self.per_field]
        return saved

    def distinct_champions(self) -> list[SavedSample]:
        """Heaviest first."""
        chosen: dict[int, SavedSample] = {}
        for best in self.champions.values():
            chosen.update({id(saved): saved for _, saved in best})
        return sorted(chosen.values(), key=lambda saved: -saved.weight)

    def worst_batches(self, size: int, total_weight: float) -> list[list[SavedSample]]:
        """Batches with every champion, each filled up to the weight. More than one only if the champions overflow."""
        champions = self.distinct_champions()
        pool = sorted([*self.by_weight.values(), *champions], key=lambda saved: saved.weight)
        groups = [champions[start : start + size] for start in range(0, len(champions), size)]
        return [
            group + _filling(pool, size - len(group), total_weight - sum(saved.weight for saved in group))
            for group in groups
        ]


def _filling(pool: list[SavedSample], count: int, total_weight: float) -> list[SavedSample]:
    """That many samples that together weigh just over the total: a mix of the two nearest to the mean."""
    if count == 0:
        return []
    mean = total_weight / count
    heavy = next((saved for saved in pool if saved.weight >= mean), pool[-1])
    light = next((saved for saved in reversed(pool) if saved.weight < mean), heavy)
    if light.weight >= heavy.weight:
        return [heavy] * count
    heavy_count = min(count, math.ceil((total_weight - count * light.weight) / (heavy.weight - light.weight)))
    return [heavy] * heavy_count + [light] * (count - heavy_count)


def heaviest_total(weights: Sequence[float], size: int, order: Order) -> float:
    """The most that a batch will weigh, which is what counts when samples are packed rather than padded."""
    if size >= len(weights):
        return sum(weights) / len(weights) * size
    sums = array("d", itertools.accumulate(weights, initial=0.0))
    in_order: float = max(map(operator.sub, itertools.islice(sums, size, None), sums))
    if order == "fixed":
        return in_order
    top = sum(heapq.nlargest(size, weights))
    return top if order == "any" else max(in_order, min(top, _chernoff_bound(weights, size)))


def _chernoff_bound(weights: Sequence[float], size: int) -> float:
    counts = Counter(weights)
    largest = max(counts)
    spread = max(largest - min(counts), 1.0)
    shares: dict[float, float] = defaultdict(float)  # by how far below the largest they are, rounded towards it
    for weight, count in counts.items():
        shares[(largest - weight) * _BINS // spread * spread / _BINS] += count / len(weights)

    def bound(rate: float) -> float:
        log_moment = math.log(sum(share * math.exp(-rate * below) for below, share in shares.items()))
        return size * largest + (size * log_moment - math.log(_ACCEPTED_RISK)) / rate

    # Every rate gives a bound. These span seven powers of ten.
    return min(bound(10 ** (step / 28 - 4) / spread) for step in range(7 * 28 + 1))


class _SamplePickler(Pickler):
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_nested:
            # A sample is often a view, and pickling a view copies its whole base.
            flat = obj.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            data = bytearray(len(flat))
            if data:
                torch.frombuffer(data, dtype=torch.uint8).copy_(flat)
            return _tensor_from_bytes, (data, obj.dtype, tuple(obj.shape), obj.device)
        return super().reducer_override(obj) if hasattr(Pickler, "reducer_override") else NotImplemented


def _tensor_from_bytes(
    data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).to(device, copy=True)


def pickle_sample(sample: object) -> bytes | None:
    stream = io.BytesIO()
    try:
        _SamplePickler(stream).dump(sample)
    except Exception:  # an open file, say
        return None
    return stream.getvalue()


def shallow_copy(sample: object) -> object:
    """A copy to hand to a collate function, which may pop or replace the sample's fields."""
    return copy.copy(sample) if not isinstance(sample, (torch.Tensor, NumpyArray)) else sample

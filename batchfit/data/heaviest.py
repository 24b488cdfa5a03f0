"""Keep the heaviest samples seen, field by field, and compose the worst batch from them."""

import copy
import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from batchfit.data.batches import Axis
from batchfit.data.numpy_if_present import NumpyArray

try:  # in a worker, the classes of the caller's main module cannot be imported by name
    from cloudpickle import Pickler
except ImportError:  # in a program they can
    from pickle import Pickler

_BUCKET_RATIO = 1.15  # between two kept samples' weights; a mix of two makes up any mean


@dataclass(frozen=True)
class SavedSample:
    """A sample as it was read: reading its index again could give another augmentation."""

    weight: int
    shapes: str
    position: int
    pickled: bytes | None  # None if it cannot be pickled or is not kept, and must be read again
    key: object = None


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

    def add_champions_of(self, other: "Heaviest") -> None:
        """Its keys mean nothing here, so only the samples that it has kept count."""
        kept = {id(saved): replace(saved, key=None) for saved in other.distinct_champions() if saved.pickled}
        for axis, best in other.champions.items():
            joined = self.champions.get(axis, []) + [(length, kept[id(one)]) for length, one in best if one.pickled]
            if joined:
                self.champions[axis] = sorted(joined, key=lambda entry: -entry[0])[: self.per_field]

    @property
    def saved(self) -> list[SavedSample]:
        return [*self.distinct_champions(), *self.by_weight.values()]

    def without_samples(self) -> "Heaviest | None":
        """With their keys alone. None if they have none, as in a stream."""
        kept = self.saved
        if any(saved.key is None for saved in kept):
            return None
        bare = {id(saved): replace(saved, pickled=None) for saved in kept}
        return Heaviest(
            self.per_field,
            {axis: [(length, bare[id(saved)]) for length, saved in best] for axis, best in self.champions.items()},
            {bucket: bare[id(saved)] for bucket, saved in self.by_weight.items()},
        )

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
    """That many samples that together weigh just over the total: mostly the two nearest to the mean."""
    if count == 0:
        return []
    mean = total_weight / count
    heavy = next((saved for saved in pool if saved.weight >= mean), pool[-1])
    light = next((saved for saved in reversed(pool) if saved.weight < mean), heavy)
    if light.weight >= heavy.weight:
        return [heavy] * count
    heavy_count = min(count, math.ceil((total_weight - count * light.weight) / (heavy.weight - light.weight)))
    # Lighter ones make up for rounding that count up, which can add a good share where the two are far apart.
    lighter = [saved for saved in pool if saved.weight <= light.weight]
    return [heavy] * heavy_count + _filling(lighter, count - heavy_count, total_weight - heavy_count * heavy.weight)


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

"""What tells, without a scan, that a loader has other samples than in an earlier pass or run."""

import contextlib
import zlib
from array import array
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from batchfit.data import batches, loaders
from batchfit.data.reachable import held_by
from batchfit.data.reader import keys_of
from batchfit.data.scan import Scan
from batchfit.programs.inside.surveys import plain_values

_MOST_REREAD = 12  # samples of different weights, which other data does not match by chance


def state_of(loader: DataLoader) -> object:
    """Which lists a dataset holds. Of a stream, the numbers and names that it holds or reads, such as its file."""
    dataset = loader.dataset
    attributes = getattr(dataset, "__dict__", {}).values()
    if isinstance(dataset, IterableDataset):
        return plain_values([*attributes, *held_by(type(dataset).__iter__)])
    return [id(value) for value in attributes if isinstance(value, list)]


def selection_of(loader: DataLoader) -> int:
    """A checksum of the indices that a subset or a sampler picks, or 0 if they pick no part."""
    dataset = loader.dataset
    if isinstance(dataset, Subset):
        return _checksum(_as_list(dataset.indices))  # in order, since they are the samples' keys
    if isinstance(dataset, IterableDataset) or loaders.sampler_of(loader) is None:
        return 0
    keys = keys_of(loader)
    with contextlib.suppress(TypeError):  # they are no numbers
        return (
            0 if type(keys) is range and len(keys) == loaders.length_of(dataset) else _checksum(sorted(_as_list(keys)))
        )
    return 0


def heaviest_keys(scan: Scan | None) -> list[object]:
    champions = scan.heaviest.distinct_champions() if scan and scan.heaviest else []
    return [saved.key for saved in champions if saved.key is not None]


def reread_saved(loader: DataLoader, scan: Scan) -> tuple[int, ...]:
    """Their weights, the heaviest's first. Nothing, where that would show no change of the data."""
    if not (scan.heaviest and len(scan.weights)) or scan.is_augmented:
        return ()
    others = [saved.key for saved in scan.heaviest.by_weight.values() if saved.key is not None]
    keys = heaviest_keys(scan)[:1] + others[-_MOST_REREAD:]
    with contextlib.suppress(LookupError):  # there are fewer samples now
        return _weights_at(loader, keys) if keys else ()
    return ()


def _weights_at(loader: DataLoader, keys: list[object]) -> tuple[int, ...]:
    """With workers, a read in this process could open files that they would then share."""
    once = loaders.as_base_class(
        loader, batch_sampler=[keys], collate_fn=_weights, num_workers=min(1, loader.num_workers)
    )
    return tuple(next(iter(loaders.altered(once, persistent_workers=False, pin_memory=False))))


def _weights(samples: list[object]) -> list[int]:
    return [batches.extents(sample)[1] for sample in samples]


def _checksum(indices: Any) -> int:
    return zlib.crc32(array("q", indices))


def _as_list(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else indices

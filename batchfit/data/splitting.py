"""Cut a batch of any form into parts along its samples, or fill it up."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from batchfit.core.errors import InputError
from batchfit.data.batches import MOST_FIELDS, attributes, leaves, map_children
from batchfit.data.numpy_if_present import NumpyArray

_ARRAYS = (torch.Tensor, NumpyArray)


def count_samples(batch: object) -> int:
    count = _count(batch)
    if not count:
        raise InputError(f"batch is empty, or holds no tensor or list to split: it is a {type(batch).__name__}.")
    return count


def take(batch: object, start: int, stop: int, count: int) -> object:
    """Samples ``start`` to ``stop``. A field of another length than the batch's is shared, and goes in whole."""

    def cut(field: Any) -> object:
        return field[start:stop] if getattr(field, "ndim", 1) and len(field) == count else field

    return _map_fields(cut, batch, count)


def filled(batch: object, count: int, size: int, axis: int) -> object:
    """With its samples repeated up to that size. Unchanged if some array has no row for each, as when packed."""
    rows = [row % count for row in range(size)]

    def axis_of(array: Any) -> int | None:
        return next((one for one in (axis, 0) if array.shape[one : one + 1] == (count,)), None)

    def repeat(field: Any) -> object:
        if not isinstance(field, _ARRAYS):
            return type(field)(field[row] for row in rows)
        index: Any = (*[slice(None)] * (axis_of(field) or 0), rows)
        return field[index] if field.ndim else field

    arrays = (leaf for _, leaf in leaves(batch) if isinstance(leaf, _ARRAYS) and leaf.ndim)
    return batch if any(axis_of(array) is None for array in arrays) else _map_fields(repeat, batch, count)


def _map_fields(function: Callable[[Any], object], batch: object, count: int, is_whole_batch: bool = True) -> object:
    """Applies it to each array, and to each list that has an item for every sample."""
    if isinstance(batch, _ARRAYS):
        return function(batch)
    if isinstance(batch, (list, tuple)) and len(batch) == count and _lists_samples(batch, count, is_whole_batch):
        return function(batch)
    if not _fields(batch):
        return batch
    return map_children(lambda field: _map_fields(function, field, count, False), batch)


def _count(batch: object) -> int | None:
    if isinstance(batch, _ARRAYS):
        return len(batch) if batch.ndim else None
    if isinstance(batch, (list, tuple)) and (len(batch) > MOST_FIELDS or not any(map(_is_container, batch))):
        return len(batch)
    fields = _fields(batch)
    lists = [field for field in fields if isinstance(field, (list, tuple))]
    lengths = [len(field) for field in fields if isinstance(field, _ARRAYS) and field.ndim]
    if not lengths and len(lists) > 1 and len({len(field) for field in lists}) == 1:
        return len(lists[0])  # a list of images and a list of their targets
    lengths = lengths or [count for field in fields if (count := _count(field))]
    # A leading 1 is usually there to broadcast.
    return max(Counter(lengths).items(), key=lambda entry: (entry[0] > 1, entry[1]), default=(None,))[0]


def _lists_samples(items: Sequence[object], count: int, is_whole_batch: bool) -> bool:
    """A list as long as the batch may still be a record, as [inputs, labels] is for a batch of two."""
    if hasattr(items, "_fields"):
        return False
    if len(items) > MOST_FIELDS or not any(map(_is_container, items)):
        return True
    return not is_whole_batch and not all(_count(item) == count for item in items)


def _is_container(value: object) -> bool:
    return isinstance(value, _ARRAYS) or bool(_fields(value))


def _fields(value: object) -> list[object]:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    is_record = hasattr(value, "__dataclass_fields__") or (
        hasattr(value, "to") and not isinstance(value, torch.nn.Module)
    )
    return list(attributes(value).values()) if is_record and not isinstance(value, (type, *_ARRAYS)) else []

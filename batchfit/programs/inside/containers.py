"""Tell, among the values that a program holds, those that may hold its samples."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from batchfit.data import batches
from batchfit.data.numpy_if_present import NumpyArray
from batchfit.programs.inside.length_arrays import are_offsets

_LEAST_HIDDEN_SAMPLES = 1000  # a smaller dict or tuple may be a model's weights
_LOOKED_AT = 32  # samples


def has_extent(sample: object, counts_text: bool) -> bool:
    is_model = isinstance(sample, (torch.nn.Module, torch.nn.Parameter))
    return not is_model and any(counts_text or not isinstance(leaf, str) for _, leaf in batches.leaves(sample))


def may_hide_samples(value: Any) -> bool:
    """In a form in which no worst batch can be laid out."""
    is_table = _is_table(value)
    is_array = type(value) in (torch.Tensor, NumpyArray) and value.ndim == 1
    if not (is_table or is_array or type(value) in (tuple, dict)) or len(value) < _LEAST_HIDDEN_SAMPLES:
        return False
    if is_table or are_offsets(value):
        return True
    if is_array and not (type(value) is NumpyArray and value.dtype.kind == "O"):
        return False
    return has_extent(next(iter(value.values() if type(value) is dict else value)), counts_text=False)


def may_vary(hiding: Any) -> bool:
    """Of a list, or what may hide samples. A vocabulary's numbers or vectors do not."""
    if _is_table(hiding) or are_offsets(hiding):
        return True
    first = itertools.islice(hiding.values() if type(hiding) is dict else hiding, _LOOKED_AT)
    return len({batches.extents(sample)[1] for sample in first}) > 1


def are_keys(items: list[object], held: Iterable[Any]) -> bool:
    """Of a dict that has the samples themselves."""
    tables = (value for value in held if type(value) is dict and may_hide_samples(value))
    return isinstance(items[0], str) and any(items[0] in table for table in tables)


def _is_table(value: object) -> bool:
    return any(kind.__name__ in ("DataFrame", "Series") for kind in type(value).__mro__)

"""Samples that come padded to one shape. A step that trims or packs them costs what their zeros leave."""

from collections.abc import Sequence

import torch

from batchfit.data import batches
from batchfit.data.numpy_if_present import NumpyArray, numpy

_CLEARLY = 1.3  # the odd token that is zero makes less of a difference


def without_padding(value: object) -> tuple[torch.Tensor, ...]:
    """For each field, a tensor with no data, and with as many elements as the field has other than zeros."""
    counts = (_count_nonzero(leaf) for _, leaf in batches.leaves(value))
    return tuple(torch.empty(count, device="meta") for count in counts if count is not None)


def unpadded_weight(value: object) -> int:
    return sum(map(len, without_padding(value)))


def are_padded(samples: Sequence[object]) -> bool:
    by_field = zip(*(map(len, without_padding(sample)) for sample in samples), strict=False)
    return any(max(counts) > _CLEARLY * min(counts) + 1 for counts in by_field)


def _count_nonzero(leaf: object) -> int | None:
    if isinstance(leaf, torch.Tensor) and leaf.ndim and leaf.layout == torch.strided and not leaf.is_nested:
        return int(leaf.count_nonzero())
    if isinstance(leaf, NumpyArray) and leaf.ndim:
        return int(numpy.count_nonzero(leaf))
    return sum(map(bool, leaf)) if isinstance(leaf, list) and leaf and isinstance(leaf[0], int) else None

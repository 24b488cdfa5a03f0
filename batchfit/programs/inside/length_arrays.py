"""Arrays of whole numbers that may say how long each sample is. For one turn, they hold their largest throughout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from batchfit.data.numpy_if_present import NumpyArray

_USUAL_SHARE = 0.99  # of the rows
_CLEARLY = 1.02
_LOOKED_AT = 1000  # rows
_MOST_ROWS = 20_000_000  # a longer array holds tokens, and would take long to copy


def has_rare_top(value: Any) -> bool:
    """Labels and indices have none, and nor have lengths whose longest comes in most batches anyway."""
    if not _is_column_of_integers(value):
        return False
    numbers = value.cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(value.astype("int64"))
    usual = int(numbers.kthvalue(int(_USUAL_SHARE * len(numbers))).values)
    return usual > 0 and int(numbers.max()) > _CLEARLY * usual


def are_offsets(value: Any) -> bool:
    """Where each sample begins in one flat array. Unlike positions, they rise by uneven steps."""
    if not _is_column_of_integers(value):
        return False
    steps = value[1:_LOOKED_AT] - value[:-1][: _LOOKED_AT - 1]
    return bool(0 < steps.min() < steps.max())


@contextlib.contextmanager
def filled_with_top(array: Any) -> Iterator[None]:
    own = array.to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()
    array[:] = int(own.max())
    try:
        yield
    finally:
        array[:] = own


def _is_column_of_integers(value: Any) -> bool:
    if type(value) is torch.Tensor:
        is_whole = value.dtype in (torch.int16, torch.int32, torch.int64) and value.stride() == (1,)
    else:
        is_whole = type(value) is NumpyArray and value.dtype.kind in "iu" and value.flags.writeable
    return is_whole and value.ndim == 1 and 1 < len(value) <= _MOST_ROWS

"""The many small tensors of a dataset, stored in bulk: one by one, a million samples take minutes to send."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchfit._compat.tensors import base_of, stands_alone

# Copying a larger one could start PyTorch's threads, in a process that is then forked.
_LARGEST_BYTES = 1 << 14
_STACKED_AT_ONCE = 1 << 14  # tensors; it bounds the copy that stacking makes


def belongs_in_table(tensor: torch.Tensor, least_base_bytes: int) -> bool:
    """A small tensor that shares its memory with no other, or a view of a large one."""
    if (base := base_of(tensor)) is not None:
        return base.nbytes >= least_base_bytes and base.dtype is tensor.dtype
    return 0 < tensor.nbytes <= _LARGEST_BYTES and stands_alone(tensor)


@dataclass(frozen=True)
class _Copies:
    numbers: np.ndarray
    stacked: torch.Tensor

    def tensors(self) -> Iterable[torch.Tensor]:
        """Each with a storage of its own again, so that they take the memory that the user's do."""
        return torch.unbind_copy(self.stacked)  # type: ignore[func-returns-value, return-value]


@dataclass(frozen=True)
class _Views:
    numbers: np.ndarray
    base: torch.Tensor
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offsets: np.ndarray

    def tensors(self) -> Iterable[torch.Tensor]:
        first = int(self.offsets[0])
        steps = np.unique(np.diff(self.offsets))
        if len(steps) == 1 and steps[0] > 0:  # rows in order, which one call makes
            return self.base.as_strided((len(self.offsets), *self.shape), (int(steps[0]), *self.stride), first).unbind()
        return [self.base.as_strided(self.shape, self.stride, offset) for offset in self.offsets.tolist()]


Group = _Copies | _Views


def grouped(tensors: Sequence[torch.Tensor]) -> list[Group]:
    alike: dict[object, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        base = base_of(tensor)
        alike[tensor.shape, tensor.dtype if base is None else (id(base), tensor.stride())].append(number)
    groups: list[Group] = []
    for numbers in alike.values():
        first = tensors[numbers[0]]
        if (base := base_of(first)) is not None:
            offsets = np.array([tensors[number].storage_offset() for number in numbers])
            groups.append(_Views(np.array(numbers), base.detach(), tuple(first.shape), first.stride(), offsets))
            continue
        for start in range(0, len(numbers), _STACKED_AT_ONCE):
            some = numbers[start : start + _STACKED_AT_ONCE]
            groups.append(_Copies(np.array(some), torch.stack([tensors[number] for number in some])))
    return groups


def ungrouped(groups: Iterable[Group]) -> list[torch.Tensor]:
    by_number: dict[int, torch.Tensor] = {}
    for group in groups:
        by_number.update(zip(group.numbers.tolist(), group.tensors(), strict=True))
    return [by_number[number] for number in range(len(by_number))]

"""Lend the caller's own objects to a trial in this process, and put everything back."""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from batchfit._compat.tensors import storage_id, without_subclass_overrides
from batchfit.core.units import MIB
from batchfit.data.loaders import lightning_instance
from batchfit.data.reachable import is_users, reachable
from batchfit.runners.offload import host_view

_MOST_ARRAY_BYTES = 16 * MIB  # a larger array is data, and a copy would double it


@contextlib.contextmanager
def restoring(owned: list[object], host_copies: dict[int, torch.UntypedStorage]) -> Iterator[None]:
    """Inside, modules hold copies of their tensors, so that the originals are never written to."""
    with contextlib.ExitStack() as undo:
        seen: set[int] = set()
        for item in _stateful(owned):
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, torch.Generator):
                undo.callback(item.set_state, item.get_state())
            elif isinstance(item, torch.Tensor):
                _swap_in_copy(item, host_copies, undo)
            else:
                _remember_attributes(item, undo)
        _remember_data(owned, seen, undo)
        yield


def _remember_data(owned: list[object], seen: set[int], undo: contextlib.ExitStack) -> None:
    """A stream's position, and what a dataset believes that it has cached."""
    datasets = [item for item in reachable(owned) if isinstance(item, Dataset)]
    for item in reachable(datasets):
        if id(item) in seen or isinstance(item, type) or not is_users(item) or not hasattr(item, "__dict__"):
            continue
        undo.callback(_refill, vars(item), dict(vars(item)))
        for value in vars(item).values():
            if type(value) in (list, deque, set, dict, defaultdict, OrderedDict):
                undo.callback(_refill, value, copy.copy(value))
            elif type(value) is torch.Tensor and value.is_cpu and value.dtype == torch.bool:
                undo.callback(_refill_array, value.numpy(), value.numpy().copy())
            elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
                undo.callback(_refill_array, value, np.array(value))


def _refill_array(array: np.ndarray, contents: np.ndarray) -> None:
    if array.tobytes() != contents.tobytes():
        array[...] = contents


def _stateful(owned: Iterable[object]) -> Iterator[object]:
    for item in owned:
        if isinstance(item, nn.Module):
            for module in item.modules():
                yield module
                # Through the base class, since users override these and leave out the argument.
                yield from (*nn.Module.parameters(module, False), *nn.Module.buffers(module, False))
        elif isinstance(item, Optimizer):
            yield item
            yield from (parameter for group in item.param_groups for parameter in group["params"])
        elif isinstance(item, DataLoader):
            yield from filter(None, (item.generator, getattr(item.sampler, "generator", None)))
        elif any(lightning_instance(item, name) for name in ("LightningDataModule", "Callback")):
            yield item


def _remember_attributes(item: object, undo: contextlib.ExitStack) -> None:
    attributes = dict(vars(item))
    undo.callback(_restore_attributes, item, type(item), attributes)
    # Private containers are the framework's books (parameters, hooks, hyperparameters), and change in place.
    for name, value in attributes.items():
        if isinstance(value, (dict, set)) and name.startswith("_"):
            undo.callback(_refill, value, copy.copy(value))
    if isinstance(item, Optimizer):
        item.param_groups = [dict(group) for group in item.param_groups]


def _restore_attributes(item: object, kind: type, attributes: dict[str, object]) -> None:
    object.__setattr__(item, "__class__", kind)  # lazy modules change theirs
    _refill(vars(item), attributes)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, (list, deque)) else container.update)(contents)


def _swap_in_copy(
    tensor: torch.Tensor, host_copies: dict[int, torch.UntypedStorage], undo: contextlib.ExitStack
) -> None:
    if nn.parameter.is_lazy(tensor):
        undo.callback(_restore_tensor, tensor, type(tensor), tensor.data, None, tensor.requires_grad)
        return
    data = tensor.data
    undo.callback(
        _restore_tensor, tensor, type(tensor), data, tensor.grad if tensor.is_leaf else None, tensor.requires_grad
    )
    on_host = host_copies.get(storage_id(data.untyped_storage())) if data.layout == torch.strided else None
    tensor.grad = None
    tensor.data = data.clone() if on_host is None else host_view(data, on_host).to(data.device)


def _restore_tensor(
    tensor: torch.Tensor, kind: type, data: torch.Tensor, grad: torch.Tensor | None, requires_grad: bool
) -> None:
    with without_subclass_overrides():  # a lazy parameter refuses all of this
        tensor.grad = None
        tensor.data = data
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
    tensor.__class__ = kind

"""How to pickle the objects that plain cloudpickle refuses, or silently changes."""

import importlib
import inspect
import io
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from batchfit._compat.dynamo import IN_PLACE_ATTRIBUTE, Compiled, recompile
from batchfit._compat.tensors import hooks_of
from batchfit._compat.training import attributes_without_workers, install_step_hooks
from batchfit.data.batches import Shape
from batchfit.data.loaders import lightning_instance
from batchfit.protection.patching import active_view
from batchfit.runners.pickling.stand_ins import reduce_to_stand_in
from batchfit.workloads.optimizers import stateless_attributes


def reduce_special(obj: object) -> object:
    """A ``__reduce__`` value, or None where the object's own will do."""
    if stand_in := reduce_to_stand_in(obj):
        return stand_in
    if isinstance(obj, torch.Tensor):
        return _reduce_tensor(obj)
    if isinstance(obj, nn.Module):
        return _reduce_module(obj)
    if inspect.isfunction(obj):
        compiled = Compiled.of(obj)
        return (recompile, (compiled.original, compiled.options)) if compiled and not _is_importable(obj) else None
    if isinstance(obj, Optimizer):
        return _by_attributes(obj, stateless_attributes(obj), _set_optimizer)
    if isinstance(obj, DataLoader):
        return _by_attributes(obj, attributes_without_workers(obj))
    if isinstance(obj, np.memmap):
        return _reduce_memmap(obj)
    if isinstance(obj, getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", ())):
        return _disabled_wandb_run, ()  # a copy would attach to the user's run
    if isinstance(obj, getattr(sys.modules.get("accelerate.utils.operations"), "ConvertOutputsToFp32", ())):
        return _by_attributes(obj, vars(obj))  # around the forward of a model prepared with mixed precision
    if lightning_instance(obj, "Trainer"):
        # A whole Trainer would write into the user's folders. Trials attach their own.
        return type(None), ()
    return None


def _by_attributes(obj: object, attributes: dict[str, object], setter: Callable[..., None] | None = None) -> object:
    return _blank, (type(obj),), attributes, None, None, setter or _set_attributes


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _set_attributes(obj: object, attributes: dict[str, object]) -> None:
    vars(obj).update(attributes)


def _set_optimizer(optimizer: Optimizer, attributes: dict[str, object]) -> None:
    vars(optimizer).update(attributes)
    install_step_hooks(optimizer)


def _reduce_tensor(tensor: torch.Tensor) -> object:
    if tensor.grad_fn is not None:
        return tensor.detach().__reduce_ex__(5)
    hooks = hooks_of(tensor)
    if not hooks or not isinstance(tensor, nn.Parameter):
        return None
    reduced = tensor.__reduce_ex__(5)
    return reduced[0], reduced[1], hooks, None, None, _register_hooks


def _register_hooks(tensor: torch.Tensor, hooks: dict[str, list[object]]) -> None:
    for add, functions in hooks.items():
        for function in functions:
            getattr(tensor, add)(function)


def _reduce_module(module: nn.Module) -> object:
    if compiled := Compiled.of(module):
        return recompile, (compiled.original, compiled.options)
    if isinstance(module, torch.jit.ScriptModule):
        return _load_script, (module.save_to_buffer(),)
    in_place = Compiled.of(vars(module).get(IN_PLACE_ATTRIBUTE))
    if not in_place and not nn.utils.parametrize.is_parametrized(module):
        return None
    attributes = {name: value for name, value in vars(module).items() if name != IN_PLACE_ATTRIBUTE}
    return _blank, (type(module),), (attributes, in_place and in_place.options), None, None, _set_module


def _set_module(module: nn.Module, state: tuple[dict[str, object], dict[str, object] | None]) -> None:
    attributes, compile_options = state
    vars(module).update(attributes)
    if compile_options:
        module.compile(**compile_options)


def _disabled_wandb_run() -> object:
    return importlib.import_module("wandb").init(mode="disabled")


def _load_script(saved: bytes) -> object:
    return torch.jit.load(io.BytesIO(saved))


def _reduce_memmap(array: np.memmap) -> object:
    """Reopen by path rather than copy. Writes go to the overlay or stay private, never to the user's file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or array.filename is None or array.mode == "c" or array.size == 0:
        return np.asarray(array).__reduce_ex__(5)
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _open_memmap, (str(array.filename), array.mode, offset, array.shape, array.dtype, array.strides)


def _open_memmap(path: str, mode: str, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> np.ndarray:
    whole = np.memmap(path, mode="r" if mode == "r" else "r+" if active_view() else "c")
    return np.ndarray(shape, dtype, whole, offset, strides)


def _is_importable(function: Callable[..., object]) -> bool:
    module = sys.modules.get(function.__module__)
    return function.__module__ != "__main__" and getattr(module, function.__qualname__, None) is function

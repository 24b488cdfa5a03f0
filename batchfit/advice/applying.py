"""Turn the arguments of a search into those of the changed run, by executing the changes' own code."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from batchfit.advice.change import Change
from batchfit.data import loaders
from batchfit.devices.cuda_settings import allocator_to_try
from batchfit.runners.offload import offloaded, training_tensors


@contextlib.contextmanager
def applied(changes: Sequence[Change], arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """On leaving, the caller's model and settings are as they were."""
    changed = dict(arguments)
    with contextlib.ExitStack() as undo:
        for change in changes:
            changed |= {name: value for name in ("precision", "loop") if (value := getattr(change, name))}
            if change.allocator_settings:
                undo.callback(allocator_to_try.reset, allocator_to_try.set(change.allocator_settings))
                changed["isolation"] = "process"  # only a new process reads them
            if change.loader_code:
                changed["data"] = _data(change, arguments["data"])
            if change.model_code:
                changed["model"] = _model(change, arguments["model"], undo)
            if change.optimizer_code:
                changed["optimizer"] = _optimizer(change, arguments, undo)
        yield changed


def _data(change: Change, data: Any) -> object:
    if isinstance(data, DataLoader) or loaders.is_dataset(data):
        return _cut_loader(change, partial(loaders.loader_at, data, argument="data"), 1)
    return partial(_cut_loader, change, data)


def _cut_loader(change: Change, make: Callable[[int], object], size: int) -> object:
    return change.execute(change.loader_code, loader=make(size), kept=list(change.kept))["loader"]


def _model(change: Change, model: Any, undo: contextlib.ExitStack) -> object:
    if not isinstance(model, nn.Module):
        return partial(_changed_model, change, model)
    # In place, since a copy would double its memory and part it from its optimizer.
    for module in model.modules():
        books = {
            name: copy.copy(value) for name, value in vars(module).items() if type(value) in (dict, OrderedDict, list)
        }
        undo.callback(_put_back, module, dict(vars(module)), books)
    change.execute(change.model_code, model=_unwrapped(model))
    return model


def _put_back(module: nn.Module, attributes: dict[str, Any], books: dict[str, Any]) -> None:
    """``books`` are the earlier contents of its containers, such as those of its hooks."""
    vars(module).clear()
    vars(module).update(attributes)
    for name, contents in books.items():
        attributes[name].clear()
        (attributes[name].extend if isinstance(contents, list) else attributes[name].update)(contents)


def _changed_model(change: Change, make: Callable[[], nn.Module]) -> nn.Module:
    change.execute(change.model_code, model=(model := make()))
    return model


def _optimizer(change: Change, arguments: dict[str, Any], undo: contextlib.ExitStack) -> object:
    if not isinstance(old := arguments.get("optimizer"), Optimizer):
        return partial(_new_optimizer, change, old)
    # The search no longer sees the old one, whose state the changed run would not have.
    undo.enter_context(offloaded(training_tensors([old])))
    return change.execute(change.optimizer_code, model=_unwrapped(arguments["model"]), optimizer=old)["optimizer"]


def _new_optimizer(change: Change, make_old: Callable[..., object] | None, parameters: Iterator[object]) -> object:
    listed = list(parameters)
    model = SimpleNamespace(parameters=listed.__iter__)
    old = make_old and make_old(iter(listed))
    return change.execute(change.optimizer_code, model=model, self=model, optimizer=old)["optimizer"]


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model

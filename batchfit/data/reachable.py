"""What data holds, however it is wrapped."""

import gc
import inspect
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

import torch
from torch.utils.data import DataLoader

from batchfit._compat.training import attributes_without_workers
from batchfit.core.users_code import is_users_file
from batchfit.data.loaders import lightning_instance
from batchfit.data.numpy_if_present import NumpyArray

_MOST_OBJECTS = 100_000  # a dataset can lead to millions
_MOST_ITEMS = 100  # of one container; more are samples
_ENDS = (str, bytes, int, float, type(None), torch.Tensor, NumpyArray, ModuleType, CodeType, logging.Logger)
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))


def reachable(roots: Iterable[object], is_end: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """Nearest first: through attributes, closures, generators' frames, and the globals that the user's code names."""
    seen: dict[int, object] = {}
    pending = deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.popleft()
        if id(item) not in seen and not issubclass(type(item), _ENDS) and not lightning_instance(item, "Trainer"):
            seen[id(item)] = item
            yield item
            pending.extend(() if is_end(item) else held_by(item))


def is_users(item: object) -> bool:
    """Whether the class, or the object's class, is defined outside the installed libraries."""
    kind = item if isinstance(item, type) else type(item)
    try:
        return is_users_file(inspect.getfile(kind))
    except (TypeError, OSError):  # built in, or defined in a notebook
        return kind.__module__ == "__main__"


def held_by(item: object) -> Iterable[object]:
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if is_users(item) else ()
    if isinstance(item, FunctionType):
        cells = [content for cell in item.__closure__ or () for content in gc.get_referents(cell)]
        names = _names_in(item.__code__) if is_users_file(item.__code__.co_filename) else ()
        return [*cells, item.__defaults__, *map(item.__globals__.get, names)]
    if isinstance(item, DataLoader):
        return attributes_without_workers(item).values()
    if isinstance(item, torch.nn.Module):
        return [type(item), *(value for name, value in vars(item).items() if name not in _OF_EVERY_MODULE)]
    if type(item) in (list, tuple, set, deque, dict):
        # A module's globals are reached only by name.
        if isinstance(item, dict):
            item = () if "__builtins__" in item else item.values()
        return list(itertools.islice(item, _MOST_ITEMS))  # type: ignore[call-overload]
    return gc.get_referents(item)[:_MOST_ITEMS]


def _names_in(code: CodeType) -> list[str]:
    """With those in its comprehensions and inner functions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names_in, inner))]

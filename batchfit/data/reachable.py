"""What data holds, however it is wrapped."""

import gc
import inspect
import itertools
import logging
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchfit._compat.training import attributes_without_workers
from batchfit.data.loaders import lightning_instance

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 100  # of one container; more are samples
_ENDS = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, ModuleType, CodeType, logging.Logger)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Nearest first: through attributes, closures, generators' frames, and the globals that the user's code names."""
    seen: dict[int, object] = {}
    pending = deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.popleft()
        if id(item) not in seen and not issubclass(type(item), _ENDS) and not lightning_instance(item, "Trainer"):
            seen[id(item)] = item
            yield item
            pending.extend(held_by(item))


def is_users(item: object) -> bool:
    """Whether the class, or the object's class, is defined outside the installed libraries."""
    kind = item if isinstance(item, type) else type(item)
    try:
        return not inspect.getfile(kind).startswith(_LIBRARY_FOLDERS)
    except (TypeError, OSError):  # built in, or defined in a notebook
        return kind.__module__ == "__main__"


def is_library_code(code: CodeType) -> bool:
    return code.co_filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def held_by(item: object) -> Iterable[object]:
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if is_users(item) else ()
    if isinstance(item, FunctionType):
        cells = [content for cell in item.__closure__ or () for content in gc.get_referents(cell)]
        is_library = is_library_code(item.__code__)
        return [*cells, item.__defaults__, *(() if is_library else map(item.__globals__.get, item.__code__.co_names))]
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

"""Data that has been read ahead. A generator that only goes through such data hides nothing."""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchfit.data.numpy_if_present import NumpyArray
from batchfit.data.reachable import held_by, reachable
from batchfit.programs.inside.cursors import is_file_being_read
from batchfit.programs.inside.iterator_parts import parts_of
from batchfit.programs.inside.loaders import ServedPass


class KnownData:
    """Samples are known by their count, which their labels, their order and their indices share."""

    def __init__(self) -> None:
        self._counts: set[int] = set()
        self._sources: weakref.WeakSet[object] = weakref.WeakSet()

    def add_samples(self, count: int) -> None:
        self._counts.add(count)

    def add_served(self, iterator: object) -> None:
        self._sources.update(filter(inspect.isgenerator, (iterator, *parts_of(iterator))))

    def add_files_of(self, dataset: object) -> None:
        self._sources.update(filter(is_file_being_read, reachable([dataset], _is_ours)))

    def is_read_by(self, reader: object) -> bool:
        """The nearest data that it holds or names decides."""
        for item in reachable([reader], _is_ours):
            if is_file_being_read(item):
                return item in self._sources
            if issubclass(type(item), (DataLoader, ServedPass)) or (
                inspect.isgenerator(item) and item in self._sources
            ):
                return True
            if not _is_ours(item) and not self._counts.isdisjoint(_counts_in(item)):
                return True
        return False


def _is_ours(item: object) -> bool:
    """A frame's tracer and the stand-ins for names lead to all that the trial knows."""
    owner = item if inspect.isfunction(item) else type(item)
    return str(owner.__module__).startswith("batchfit.")


def _counts_in(item: object) -> Iterator[int]:
    part: Any
    for part in held_by(item):
        if type(part) is int and type(item) not in (list, tuple):  # those of a list are its data
            yield part
        elif type(part) in (list, tuple) or (type(part) in (torch.Tensor, NumpyArray) and part.ndim):
            yield len(part)

"""Datasets that a loop indexes itself, with no loader. For one turn, any index gives a sample of the worst batch."""

import contextlib
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from batchfit.data.loaders import is_dataset, length_of


def is_indexed_in_python(value: object, least_length: int) -> bool:
    is_python = inspect.isfunction(inspect.getattr_static(type(value), "__getitem__", None))
    return is_python and isinstance(value, Sized) and is_dataset(value) and (length_of(value) or 0) >= least_length


def is_position(key: object) -> bool:
    """A number, or a tensor or an array of no dimensions."""
    return isinstance(key, numbers.Integral) or getattr(key, "shape", None) == ()


def watching(dataset: object, keys: list[object]) -> contextlib.AbstractContextManager[None]:
    """Adds what the dataset is indexed by to ``keys``."""

    def see(key: object) -> object:
        keys.append(key)
        return key

    return _with_keys(dataset, see)


def redirected(dataset: object, positions: Sequence[object]) -> contextlib.AbstractContextManager[None]:
    following = itertools.cycle(positions)
    return _with_keys(dataset, lambda key: next(following) if is_position(key) else key)


@contextlib.contextmanager
def _with_keys(dataset: object, change: Callable[[object], object]) -> Iterator[None]:
    """In the class, where Python looks for the method."""
    kind: Any = type(dataset)
    is_own = "__getitem__" in vars(kind)
    original = kind.__getitem__
    kind.__getitem__ = lambda self, key: original(self, change(key) if self is dataset else key)
    try:
        yield
    finally:
        if is_own:
            kind.__getitem__ = original
        else:
            del kind.__getitem__

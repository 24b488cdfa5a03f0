"""The things that a program counts in. Each is read as a plain number, and can be set to a later one."""

import contextlib
import inspect
import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from batchfit._compat import dispatch
from batchfit.data import batches
from batchfit.data.numpy_if_present import NumpyArray, NumpyScalar
from batchfit.data.reachable import is_users
from batchfit.programs.inside.frames import MISSING, Place
from batchfit.programs.source_counters import Update
from batchfit.programs.source_loops import Variable

_MOST_UPDATES = 1_000_000  # in one jump; by then a rule has reached its cap, or goes round


class Tally(Protocol):
    frame: FrameType | None  # with whose return it must be dropped

    def get(self) -> Any:
        """Anything but a number, while it holds no count."""

    def set(self, value: Any) -> None: ...


class Number:
    """Of Python or NumPy, or the one element of a tensor or an array."""

    def __init__(self, holder: Tally) -> None:
        self.frame = holder.frame
        self._holder = holder

    def get(self) -> Any:
        held = self._holder.get()
        return held.item() if isinstance(held, NumpyScalar) or _is_one_element(held) else held

    def set(self, value: Any) -> None:
        held = self._holder.get()
        if _is_one_element(held):
            with torch.inference_mode():  # which may change a tensor of either kind
                held[...] = value
        else:
            self._holder.set(type(held)(value))


class Field:
    """Of whatever object a variable holds at the time, since a frozen state is replaced at every step."""

    def __init__(self, home: Place, field: Variable) -> None:
        self.frame = home.frame
        self._home = home
        self._key = field.key
        self._is_item = field.is_item

    def get(self) -> Any:
        return Place(self._home.get(), self._key, self._is_item).get()

    def set(self, value: Any) -> None:
        owner = self._home.get()
        if isinstance(owner, tuple):
            self._home.set(owner._replace(**{self._key: value}))  # type: ignore[attr-defined]
        elif self._is_item:
            owner[self._key] = value
        else:
            object.__setattr__(owner, self._key, value)


class Length:
    """Of a list of plain values, such as a history of losses. One of tensors is a pile, which is built or computed."""

    def __init__(self, place: Place) -> None:
        self.frame = place.frame
        self._place = place

    def get(self) -> Any:
        items = self._place.get()
        if type(items) is not list:
            return None
        arrays = (leaf for _, leaf in batches.leaves(items[-1:]) if isinstance(leaf, (torch.Tensor, NumpyArray)))
        return None if any(math.prod(array.shape) > 1 for array in arrays) else len(items)

    def set(self, value: Any) -> None:
        items = self._place.get()
        items += items[-1:] * min(value - len(items), _MOST_UPDATES)


class Iterated:
    """An ``itertools.count``."""

    frame: FrameType | None = None

    def __init__(self, count: Any) -> None:
        self._count = count

    def get(self) -> Any:
        shown = repr(self._count)[len("count(") : -1]
        return int(shown) if shown.isdigit() else None

    def set(self, value: Any) -> None:
        deque(itertools.islice(self._count, max(0, value - self.get())), maxlen=0)


class OptimizerSteps:
    """What an optimizer keeps as ``step`` for each parameter or group. Some do their heaviest work by it."""

    frame: FrameType | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def get(self) -> Any:
        return next((step.get() for step in self._steps()), None)

    def set(self, value: Any) -> None:
        for step in self._steps():
            if is_number(step.get()):
                step.set(value)

    def _steps(self) -> Iterator[Number]:
        optimizer = self._optimizer()
        for entries in itertools.chain(optimizer.state.values(), optimizer.param_groups) if optimizer else ():
            if isinstance(entries, dict) and "step" in entries:
                yield Number(Place(entries, "step", is_item=True))


class Repeated:
    """How often an update with a rule has been made. To move that on is to apply the rule as often."""

    def __init__(self, update: Update, place: Place, operands: Sequence[float], times: int) -> None:
        self.frame = place.frame
        self._place = place
        self._update = update
        self._operands = list(operands)
        self._times = times

    def get(self) -> Any:
        return self._times

    def set(self, value: Any) -> None:
        rule = self._update.rule
        assert rule is not None
        position = rule.operands.index(self._update.variable.text)
        operands = self._operands
        operands[position] = self._place.get()
        with contextlib.suppress(ArithmeticError, TypeError):  # the program's own line will raise it too
            for _ in range(min(value - self._times, _MOST_UPDATES)):
                operands[position] = rule.holds(*operands)
            self._place.set(operands[position])
        self._times = value


def tally_of(update: Update, place: Place) -> Tally | None:
    """None if what it changes is plainly no count."""
    if update.appends:
        return Length(place)
    if field := update.field:
        owner = place.get()
        if (update.is_by_method and is_users(owner)) or not _is_stored(owner, field):  # its own lines tell more
            return None
    tally = Number(Field(place, field) if field else place)
    value = tally.get()
    return tally if is_number(value) or value is MISSING else None


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_stored(owner: object, field: Variable) -> bool:
    """Rather than computed by the object's own code."""
    if field.is_item:
        return isinstance(owner, dict)
    found = inspect.getattr_static(owner, field.key, MISSING)
    if found is MISSING or isinstance(owner, type):
        return False
    is_slot = inspect.ismemberdescriptor(found) or field.key in getattr(type(owner), "_fields", ())
    return is_slot or not hasattr(type(found), "__get__")


def _is_one_element(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return type(value) is NumpyArray and value.size == 1
    if value.numel() != 1 or value.requires_grad or dispatch.is_inside_mode():  # a traced one has no value
        return False
    # To read it would break the capture of a CUDA graph, and cut a lazy device's graph in two.
    return value.is_cpu or (value.is_cuda and not torch.cuda.is_current_stream_capturing())

"""Read and write the variables of the program's running functions, and keep none of their values alive."""

import builtins
import contextlib
import ctypes
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from types import CodeType, FrameType
from typing import Any

from batchfit.data.numpy_if_present import NumpyArray
from batchfit.programs.source_loops import Variable

MISSING: Any = object()
_HAS_SNAPSHOTS = sys.version_info < (3, 13)  # until then, ``f_locals`` is a copy that stays with the frame
_OWN_REFERENCES = 3  # to that copy: the frame's, ours and the argument's


@contextlib.contextmanager
def variables_of(frame: FrameType) -> Iterator[MutableMapping[str, Any]]:
    variables = frame.f_locals
    try:
        yield variables
    finally:
        if _HAS_SNAPSHOTS and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            # Python 3.10 refreshes the copy at every traced line, and would take an empty one for ``del``.
            if sys.version_info >= (3, 11) and sys.getrefcount(variables) <= _OWN_REFERENCES + 1:
                variables.clear()


def outer_frames() -> list[FrameType]:
    """Without the caller's own. That would hold this list in a cycle, and with it the program's tensors."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][2:]


def evaluate(code: CodeType, frame: FrameType) -> Any:
    """MISSING if it raises, as the program's own line may be about to, or may guard against."""
    with variables_of(frame) as variables:
        try:
            return eval(code, frame.f_globals, variables)
        except Exception:
            return MISSING


class Place:
    """Where a variable lives. One in a function's frame must be dropped when that returns."""

    def __init__(self, owner: object, key: Any, is_item: bool = False) -> None:
        self.frame = owner if isinstance(owner, FrameType) else None
        self._key = key
        self._is_item = is_item
        self._owner: Callable[[], Any] = lambda: owner
        with contextlib.suppress(TypeError):  # a dict or a frame
            self._owner = weakref.ref(owner)

    @classmethod
    def of(cls, variable: Variable, frame: FrameType) -> "Place | None":
        if variable.owner:
            owner = evaluate(variable.owner, frame)
            return None if owner is MISSING else cls(owner, variable.key, variable.is_item)
        code = frame.f_code
        is_local = variable.key in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return cls(frame, variable.key) if is_local else cls(frame.f_globals, variable.key, is_item=True)

    def get(self) -> Any:
        if self.frame:
            with variables_of(self.frame) as variables:
                return variables.get(self._key, MISSING)
        owner = self._owner()
        if not self._is_item:
            return getattr(owner, self._key, MISSING)
        if isinstance(owner, dict):
            return owner.get(self._key, MISSING)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if type(owner) in (list, NumpyArray):
                return owner[self._key]
        return MISSING

    def set(self, value: object) -> None:
        if self.frame:
            with variables_of(self.frame) as variables:
                variables[self._key] = value
        elif self._is_item:
            self._owner()[self._key] = value
        else:
            setattr(self._owner(), self._key, value)

    def peek(self) -> Any:
        """As ``get``, but with the builtins, and without running a property."""
        if self._is_item and (owner := self._owner()) and "__builtins__" in owner and self._key not in owner:
            return getattr(builtins, self._key, MISSING)
        if self.frame or self._is_item:
            return self.get()
        found = inspect.getattr_static(self._owner(), self._key, MISSING)
        is_plain = inspect.isfunction(found) or inspect.ismodule(self._owner()) or not hasattr(type(found), "__get__")
        return self.get() if found is not MISSING and is_plain else MISSING

    def shadow(self, value: object) -> Callable[[], object]:
        """Returns what puts it back."""
        if self.frame:
            earlier = self.get()
            self.set(value)
            return lambda: self.set(earlier)
        names = self._owner() if self._is_item else getattr(self._owner(), "__dict__", None)
        if type(names) is not dict:
            return lambda: None
        earlier = names.get(self._key, MISSING)
        names[self._key] = value
        return lambda: names.pop(self._key, None) if earlier is MISSING else names.update({self._key: earlier})

"""Open files, generators and other iterators that a loop reads on through. A jump leaves them where they are."""

import contextlib
import gc
import inspect
import io
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from batchfit.programs.inside.iterator_parts import is_builtin_iterator, parts_of

_MOST_VARIABLES = 64  # of a generator
_LEAST_ITEMS = 64  # fewer are stages or tasks
_DEPTH = 3  # of generators that take from one another


class Cursors:
    """Of one loop."""

    def __init__(self, held: Mapping[str, object], is_schedule: Callable[[FrameType | None], bool]) -> None:
        named = [(name, part) for name, value in held.items() for part in (value, *parts_of(value))]
        self._cursors = dict(enumerate((name, _reference(part)) for name, part in named if _is_cursor(part)))
        self._is_schedule = is_schedule
        self._before: dict[int, Any] = {}
        self._moved: set[int] = set()
        self._gone_back: set[int] = set()

    @property
    def read_on(self) -> str:
        """The name of one. A file that has gone back has been read through, or is read at random."""
        moving_on = self._moved - self._gone_back
        return next((name for number, (name, _) in self._cursors.items() if number in moving_on), "")

    def drop(self, hides_nothing: Callable[[object], bool]) -> None:
        self._cursors = {number: named for number, named in self._cursors.items() if not hides_nothing(named[1]())}

    def look(self, counts_moves: bool) -> None:
        """Between two turns."""
        for number, (_, reference) in self._cursors.items():
            cursor = reference()
            if inspect.isgenerator(cursor) and (cursor.gi_running or self._is_schedule(cursor.gi_frame)):
                continue  # the loop lies inside it, or its counts move with a jump
            now = _position(cursor, _DEPTH)
            before = self._before.get(number, now)
            self._before[number] = now
            if counts_moves and now != before:
                self._moved.add(number)
                if type(now) is int and type(before) is int and now < before:
                    self._gone_back.add(number)


def is_file_being_read(value: Any) -> bool:
    if issubclass(type(value), io.IOBase):
        with contextlib.suppress(ValueError):  # it has been detached
            is_written = str(getattr(value, "mode", "")).startswith(("w", "a", "x"))
            return not value.closed and value.readable() and not is_written
    return False


def _is_cursor(value: Any) -> bool:
    if is_builtin_iterator(value):
        return operator.length_hint(value) >= _LEAST_ITEMS
    return inspect.isgenerator(value) or is_file_being_read(value)


def _reference(cursor: object) -> Callable[[], object]:
    """A generator may hold tensors. An iterator over a range or a list takes no weak reference."""
    return (lambda: cursor) if is_builtin_iterator(cursor) else weakref.ref(cursor)


def _position(value: Any, depth: int) -> object:
    """Differs once it has moved. A generator's ``f_locals`` would keep its tensors alive."""
    if issubclass(type(value), io.IOBase):
        return _place_in_file(value)
    if type(value) is int:
        return value
    if depth and (inspect.isgenerator(value) or inspect.isframe(value)):
        return _positions(gc.get_referents(value), depth - 1)
    if is_builtin_iterator(value):
        return operator.length_hint(value), _positions(filter(_is_cursor, parts_of(value)), depth)
    return (id(value),)


def _positions(values: Iterable[object], depth: int) -> list[object]:
    return [_position(value, depth) for value in itertools.islice(values, _MOST_VARIABLES)]


def _place_in_file(file: io.IOBase) -> float | None:
    try:
        return None if file.closed else file.tell()
    except OSError:  # a pipe cannot tell, nor can a text file while it is iterated
        return math.nan

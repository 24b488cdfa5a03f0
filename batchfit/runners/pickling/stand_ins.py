"""Send one object in place of another, wherever in a workload that one is referred to."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

# By the original's id. The original is held too, so that its id stays its own.
_current: ContextVar[dict[int, tuple[object, object]] | None] = ContextVar("stand_ins", default=None)


@contextlib.contextmanager
def standing_in(pairs: Iterable[tuple[object, object]]) -> Iterator[None]:
    """Each pair is an original and its stand-in. They add to those of an enclosing block."""
    token = _current.set((_current.get() or {}) | {id(pair[0]): pair for pair in pairs})
    try:
        yield
    finally:
        _current.reset(token)


def reduce_to_stand_in(obj: object) -> object:
    """A ``__reduce__`` value, or None if the object has no stand-in."""
    pair = (_current.get() or {}).get(id(obj))
    return pair and (_same, (pair[1],))


def _same(stand_in: object) -> object:
    return stand_in

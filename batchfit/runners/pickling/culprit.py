"""Name the part of a workload that cannot be pickled."""

import io
import pickle
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

PicklerFor = Callable[[IO[bytes]], pickle.Pickler]


def pickles(value: object, pickler_for: PicklerFor) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickler_for(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def find_culprit(names: dict[str, object], pickler_for: PicklerFor) -> str:
    """The path to the innermost part that cannot be pickled, such as ``model.encoder.lock``."""
    seen: set[int] = set()
    can_send = partial(pickles, pickler_for=pickler_for)

    def search(path: str, value: object) -> str | None:
        if id(value) in seen or can_send(value):
            return None
        seen.add(id(value))
        parts = list(_parts(value))
        inner = next(filter(None, (search(path + step, part) for step, part in parts)), None)
        # Being unsendable only through a reference back to an owner is no fault.
        return inner or (None if any(id(part) in seen and not can_send(part) for _, part in parts) else path)

    return next(filter(None, (search(name, value) for name, value in names.items())), "The workload")


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f" -> {name}", cell.cell_contents) for name, cell in cells)
        yield from (
            (f" -> {name}", value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__
        )
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif hasattr(value, "__dict__"):
        # A module's children come first, under the names that people use for them.
        children = value.named_children() if hasattr(type(value), "named_children") else ()  # type: ignore[attr-defined]
        yield from ((f".{name}", item) for name, item in (*children, *vars(value).items()))
        if not isinstance(value, type):
            yield ".__class__", type(value)

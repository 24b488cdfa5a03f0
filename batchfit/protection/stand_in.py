"""What a call that was held back returns."""

from collections.abc import Callable
from typing import Any

from batchfit.protection.patching import Handler
from batchfit.protection.view import View

_NAME = "held_back_by_batchfit"
_NO_ANSWER = "It returned a stand-in, and the program may have needed a real value."


def stand_in() -> Any:
    """It has any attribute and any item, and works in ``with``."""
    from unittest.mock import MagicMock

    value = MagicMock(name=_NAME)
    value.__enter__.return_value = value
    value.__exit__.return_value = False
    return value


def hold_back(view: View, what: str) -> Any:
    view.note(what, _NO_ANSWER)
    return stand_in()


def muted(library: str) -> Handler:
    """Where a library has no switch."""

    def handler(view: View, original: Callable[..., object], *_: object, **__: object) -> object:
        name = getattr(original, "__name__", "")
        return hold_back(view, f"{library}: {name}" if name.isidentifier() else library)

    return handler


def is_from_stand_in(*values: object) -> bool:
    """Also as text, as in the address of a run that was never made."""
    return any(_NAME in str(value) for value in values if isinstance(value, str) or "Mock" in type(value).__name__)

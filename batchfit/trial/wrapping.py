"""See calls that PyTorch has no hook for."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def wrapped(
    owner: object, name: str, before: Callable[..., None], after: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """``before`` gets the positional arguments. Other threads' calls, and calls within a call, pass unseen."""
    original, thread, depth = getattr(owner, name), threading.get_ident(), 0

    @functools.wraps(original)
    def wrapper(*arguments: object, **named: object) -> object:
        nonlocal depth
        if depth or threading.get_ident() != thread:
            return original(*arguments, **named)
        before(*arguments)
        depth += 1
        try:
            value = original(*arguments, **named)
        finally:
            depth -= 1
        after()
        return value

    setattr(owner, name, torch.compiler.disable(wrapper))
    try:
        yield
    finally:
        setattr(owner, name, original)

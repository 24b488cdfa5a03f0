"""See calls that PyTorch has no hook for, and hook in without changing what is compiled."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def wrapped(
    owner: object, name: str, before: Callable[..., None], after: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """``before`` gets the positional arguments. Other threads' calls, and calls within a call, pass unseen."""
    original = getattr(owner, name)
    thread = threading.get_ident()
    depth = 0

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


def eager(hook: Callable[..., object]) -> Callable[..., Any]:
    """For this thread alone, and never compiled."""
    thread = threading.get_ident()
    return torch.compiler.disable(lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None)


def traceless(hook: Callable[..., object]) -> Callable[..., Any]:
    """Inside compiled code it is nothing at all, since a graph break would change what the run allocates."""
    outside = eager(hook)
    return lambda *arguments: None if torch.compiler.is_compiling() else outside(*arguments)

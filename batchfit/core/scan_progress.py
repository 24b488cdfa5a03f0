"""Tell whoever listens how far a long scan has got. In a trial's process, the listener passes it on to the search."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

_listeners: list[Callable[[str], None]] = []


def report(text: str) -> None:
    if _listeners:
        _listeners[-1](text)


@contextlib.contextmanager
def reported_to(listener: Callable[[str], None], least_interval: float = 0.0) -> Iterator[None]:
    """Reports that come sooner than the interval after another are dropped, since every rank sends its own."""
    heard_at = -math.inf

    def hear(text: str) -> None:
        nonlocal heard_at
        if time.monotonic() - heard_at >= least_interval:
            heard_at = time.monotonic()
            listener(text)

    _listeners.append(hear)
    try:
        yield
    finally:
        _listeners.remove(hear)

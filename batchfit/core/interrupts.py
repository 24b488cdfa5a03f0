"""Let Ctrl-C in only where a search waits or computes, so that it never lands in the middle of putting things back."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class _Gate(threading.local):
    is_open = True
    deliver: Callable[[], None] | None = None  # set while an interrupt waits


_gate = _Gate()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """An interrupt waits for the next ``allowed`` block, or for the end of this one."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous) or not _gate.is_open:
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if not _gate.is_open:
            _gate.deliver = lambda: handle(number, None)
            return
        # It closes as the interrupt is raised, so a second one cannot cut the unwinding short.
        _gate.is_open = False
        previous(number, frame)
        _gate.is_open = True

    _gate.is_open = False
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, previous)
        finally:
            was_waiting = _gate.deliver
            _gate.deliver = None
            _gate.is_open = True
        if was_waiting:
            previous(signal.SIGINT, None)


class allowed:
    """A class, as an interrupt in a generator's ``__exit__`` would leave its clean-up to the collector."""

    def __enter__(self) -> None:
        self._was_open = _gate.is_open
        _gate.is_open = True
        deliver = _gate.deliver
        _gate.deliver = None
        if deliver:
            deliver()

    def __exit__(self, *_: object) -> None:
        _gate.is_open = self._was_open

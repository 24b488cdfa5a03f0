"""Keep Python's collector off work that it would only slow."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For work that makes many objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the collector off what is imported, now and in every later pass."""
    with without_collecting():
        try:
            yield
        finally:
            gc.freeze()

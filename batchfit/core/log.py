"""The ``batchfit`` logger. At the level INFO it gives each decision of a search, with its reason."""

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("batchfit")


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """The decisions go there alone, whatever a factory or a library sets up for the root logger."""
    level = logger.level
    propagates = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates

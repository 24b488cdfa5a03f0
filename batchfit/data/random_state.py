"""The global generators of random numbers, which datasets and collate functions draw from."""

import contextlib
import random
from collections.abc import Iterator

import torch

from batchfit.data.numpy_if_present import numpy


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def seed_all(seed: int) -> None:
    """On the host only. Call it within ``same_random_state``."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy:
        numpy.random.seed(seed)

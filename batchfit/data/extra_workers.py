"""Read a map-style dataset in more processes than its loader has, where forks of this one can do that safely."""

import contextlib
import io
import multiprocessing.connection
import os
import queue
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from batchfit.core import host
from batchfit.data.numpy_if_present import numpy
from batchfit.data.one_shot import detach_files
from batchfit.data.reachable import reachable

_PER_CORE = 2  # reading waits for storage as much as it computes
_MOST_WORKERS = 32
# A copy of these would not move on with the original, or would take what is meant for another reader.
_ONE_READER = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.connection.Connection)
_OF_CONNECTIONS = ("fileno", "cursor", "get_nowait")  # of sockets, databases and shared queues


def worker_count(loader: DataLoader) -> int:
    """How many to read with. The loader's own number, unless more are safe."""
    if sys.platform != "linux" or (loader.num_workers < 2 and not can_be_shared(loader)):
        return loader.num_workers
    # A fork ends up with its own copy of every page in which it touches a Python object.
    with_room = host.room_bytes() // _private_bytes()
    return max(loader.num_workers, min(_PER_CORE * host.cores_for_forks(), with_room, _MOST_WORKERS))


def can_be_shared(loader: DataLoader) -> bool:
    """Whether several forks can read at once. Open files are no obstacle, as each fork opens them anew."""
    for item in reachable([loader.dataset, loader.collate_fn]):
        if isinstance(item, io.IOBase):
            if isinstance(item, io.RawIOBase) and not item.closed and item.readable() and not item.seekable():
                return False
        elif isinstance(item, _ONE_READER) or any(hasattr(type(item), name) for name in _OF_CONNECTIONS):
            return False
    return True


def start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """Gives a fork its own file positions and random numbers."""
    detach_files(list(_files_being_read()), own_start, worker)
    info = get_worker_info()
    assert info is not None
    # Forks that drew the same numbers would make the heaviest draw recur, as if it were a bound.
    item: Any
    for item in reachable([info.dataset]):
        if type(item) is random.Random or (numpy and type(item) is numpy.random.RandomState):
            item.seed(random.getrandbits(32))
        elif type(item) is torch.Generator and item.device.type == "cpu":
            item.manual_seed(random.getrandbits(32))
        elif numpy and type(item) is numpy.random.Generator:
            item.bit_generator.state = type(item.bit_generator)(random.getrandbits(32)).state


def _files_being_read() -> Iterator[int]:
    """By descriptor, since libraries in C hold theirs where Python does not see them."""
    import fcntl  # not on Windows

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                yield descriptor


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return max(1, resident - shared) * os.sysconf("SC_PAGE_SIZE")

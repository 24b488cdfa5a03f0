"""Leave data whole that can be read only once: put back what was read, or read a forked copy."""

import contextlib
import heapq
import io
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import os
import queue
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from batchfit.core.errors import InputError
from batchfit.data import loaders
from batchfit.data.loaders import Loader
from batchfit.data.reachable import reachable

_SHARED_QUEUES = (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue, multiprocessing.managers.BaseProxy)
_MOST_PUT_BACK = 10_000  # a queue's producer goes on, and all that is read must be kept


def _refusal(what: str) -> InputError:
    return InputError(
        f"The data reads from {what}, which a search would use up, and none of it has been consumed. "
        f"Pass a function that builds the data anew: {loaders.FUNCTION_FORM.format(argument='data')}"
    )


class _CallersData:
    """What the caller had before the search. What a trial makes is its own to use up."""

    def __init__(self) -> None:
        self.one_shot: dict[int, object] = {}
        self.rewinds: list[Callable[[], object]] = []
        self.taken: list[tuple[queue.Queue, object]] = []

    def rewind(self) -> None:
        for rewind in self.rewinds:
            rewind()
        while self.taken:
            source, item = self.taken.pop()
            with source.mutex:
                if isinstance(source, queue.PriorityQueue):
                    heapq.heappush(source.queue, item)
                elif isinstance(source, queue.LifoQueue):
                    source.queue.append(item)
                else:
                    source.queue.appendleft(item)
                source.not_empty.notify()

    def lend_queue(self, source: queue.Queue) -> None:
        get = source.get
        task_done = source.task_done
        thread = threading.get_ident()
        pid = os.getpid()

        def get_and_keep(*arguments: Any, **named: Any) -> object:
            if os.getpid() != pid and source.empty():
                raise _refusal("a queue that another thread fills")
            item = get(*arguments, **named)
            if threading.get_ident() == thread:
                self.taken.append((source, item))
            return item

        vars(source).update(get=get_and_keep, task_done=lambda: threading.get_ident() == thread or task_done())


_callers: ContextVar[_CallersData | None] = ContextVar("callers_data", default=None)


@contextlib.contextmanager
def left_whole(owned: Iterable[object], is_copy: bool = False) -> Iterator[None]:
    """``is_copy`` says that these objects are a worker's copies, of which only a shared queue is still the caller's."""

    def refuse(*_: object, **__: object) -> None:
        raise _refusal("a queue that it shares with another process")

    data = _CallersData()
    with contextlib.ExitStack() as undo:
        for item in reachable(owned):
            if isinstance(item, _SHARED_QUEUES) and hasattr(item, "empty"):
                vars(item).update(get=refuse, get_nowait=refuse)
            elif isinstance(item, queue.Queue) and not is_copy:
                data.lend_queue(item)
            else:
                if not is_copy and _is_one_shot(item):
                    data.one_shot[id(item)] = item
                continue
            for name in ("get", "get_nowait", "task_done"):
                undo.callback(vars(item).pop, name, None)
        for file in data.one_shot.values():
            # Map-style data that seeks in a file is read in this process.
            if isinstance(file, io.IOBase) and (position := _position(file)) is not None:
                data.rewinds.append(partial(_seek_back, file, position))
        undo.callback(data.rewind)
        undo.callback(_callers.reset, _callers.set(data))
        yield


def batches_of(loader: Loader) -> Iterator[Any]:
    """One pass, from where the caller left the data."""
    if (data := _callers.get()) is None:
        return iter(loader)
    data.rewind()
    parts = [item for item in reachable([loader]) if id(item) in data.one_shot] if data.one_shot else []
    is_stream = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    if is_stream and any(map(_is_pipe, parts)):
        raise _refusal("a pipe or a socket")
    needs_copy = is_stream or any(not isinstance(part, io.IOBase) or _position(part) is None for part in parts)
    if not parts or not (needs_copy or (isinstance(loader, DataLoader) and loader.num_workers)):
        return iter(loader)
    if sys.platform != "linux":
        raise _refusal(f"a {type(parts[0]).__name__}")
    return iter(_forked(loader, parts))


def has_kept_enough() -> bool:
    return (data := _callers.get()) is not None and len(data.taken) > _MOST_PUT_BACK


def _forked(loader: Loader, parts: list[object]) -> DataLoader:
    files = [part.fileno() for part in parts if isinstance(part, io.FileIO)]
    if isinstance(loader, DataLoader) and (loader.num_workers or not isinstance(loader.dataset, IterableDataset)):
        return loaders.altered(
            loader,
            num_workers=loader.num_workers or 1,
            prefetch_factor=loader.prefetch_factor or 2,
            worker_init_fn=partial(detach_files, files, loader.worker_init_fn),
        )
    start = partial(detach_files, files, None)
    return DataLoader(
        _Whole(loader), None, collate_fn=_same, num_workers=1, worker_init_fn=start, multiprocessing_context="fork"
    )


class _Whole(IterableDataset):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[object]:
        return iter(self._loader)


def _same(batch: object) -> object:
    return batch


def detach_files(descriptors: list[int], then: Callable[[int], None] | None, worker: int) -> None:
    """A fork shares each file's position with the caller, until the file is opened anew."""
    for descriptor in descriptors:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)
    if then:
        then(worker)


def _is_one_shot(item: object) -> bool:
    if isinstance(item, io.IOBase):
        with contextlib.suppress(ValueError):  # closed or detached
            return not item.closed and item.readable()
        return False
    return isinstance(item, (Iterator, queue.SimpleQueue, multiprocessing.connection.Connection))


def _is_pipe(part: object) -> bool:
    is_raw = isinstance(part, io.RawIOBase) and not part.seekable()
    return is_raw or (isinstance(part, multiprocessing.connection.Connection) and part.readable)


def _position(file: io.IOBase) -> int | None:
    try:
        return file.tell()
    except (OSError, ValueError):  # text that is being iterated over cannot tell
        return None


def _seek_back(file: io.IOBase, position: int) -> None:
    if not file.closed and _position(file) != position:
        file.seek(position)

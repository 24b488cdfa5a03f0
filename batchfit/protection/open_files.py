"""Files that the caller had open for writing before a trial in its own process. No path leads to those writes."""

import contextlib
import gc
import io
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from batchfit.protection.large_files import LARGE_BYTES
from batchfit.protection.patching import active_view, unguarded
from batchfit.protection.view import View

_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_STANDARD_STREAMS = 3


def find_open_files() -> list[Any]:
    """Every layer of each: the text, the buffer and the raw file."""
    import psutil  # a program's own interpreter may not have it

    if not any(getattr(one, "mode", "w") != "r" for one in psutil.Process().open_files()):
        return []
    return [one for one in gc.get_objects() if type(one) in _KINDS and _is_written_file(one)]


def _is_written_file(file: Any) -> bool:
    try:
        found = os.fstat(file.fileno())
        return (
            file.writable()
            and file.fileno() >= _STANDARD_STREAMS
            and stat.S_ISREG(found.st_mode)
            and found.st_nlink > 0
        )
    except (OSError, ValueError):  # closed, or a buffer in memory
        return False


@contextlib.contextmanager
def sparing_open_files(files: list[Any], view: View) -> Iterator[None]:
    by_descriptor: dict[int, list[Any]] = {}
    for file in sorted(filter(_is_written_file, files), key=lambda one: _KINDS.index(type(one))):
        by_descriptor.setdefault(file.fileno(), []).append(file)
    with contextlib.ExitStack() as spared:
        for layers in by_descriptor.values():
            spared.enter_context(contextlib.closing(_SparedFile(layers, view)))
        yield


class _SparedFile:
    """Lives for one trial. Once the trial touches the file, its descriptor leads to a copy until the trial's end.

    The caller's other threads still write to the file itself.
    """

    def __init__(self, layers: list[Any], view: View) -> None:
        self._view = view
        self._lock = threading.RLock()
        self._texts = [one for one in layers if isinstance(one, io.TextIOWrapper) and not one.write_through]
        self._binary = next(one for one in layers if not isinstance(one, io.TextIOWrapper))
        self._descriptor = self._binary.fileno()
        self._real = -1
        self._layers = layers
        for text in self._texts:
            text.reconfigure(write_through=True)  # so that each write arrives in the thread that made it
        self._binary.flush()
        self._methods = ["write", "truncate", "fileno"]
        # A reader of a large file seeks too, and that is not worth a copy.
        if not self._binary.readable() or os.fstat(self._descriptor).st_size <= LARGE_BYTES:
            self._methods.append("seek")
        for name in self._methods:
            setattr(self._binary, name, partial(self._call, name, getattr(self._binary, name)))
        for layer in layers:
            layer.close = partial(self._close_file, layer.close)

    def close(self) -> None:
        with self._lock:
            for name in self._methods:
                delattr(self._binary, name)
            for layer in self._layers:
                del layer.close
            if self._real >= 0:
                self._restore_descriptor()
            for text in self._texts:
                if not text.closed:
                    text.reconfigure(write_through=False)

    def _call(self, name: str, original: Callable[..., object], *arguments: Any) -> object:
        with self._lock:
            if self._is_trials():
                if self._real < 0:
                    self._swap_in_copy()
            elif self._real >= 0 and name == "write":
                return os.write(self._real, *arguments)
            elif self._real >= 0 and name == "fileno":
                return self._real
            return original(*arguments)

    def _close_file(self, original: Callable[[], None]) -> None:
        """The caller still needs it after the trial."""
        if not self._is_trials():
            original()

    def _is_trials(self) -> bool:
        return active_view() is self._view

    def _swap_in_copy(self) -> None:
        self._binary.flush()
        position = self._binary.tell()
        self._real = os.dup(self._descriptor)
        with unguarded(), tempfile.TemporaryFile(dir=self._view.spec.folder) as copy:
            if self._binary.readable():
                with open(self._real, "rb", closefd=False) as content:
                    content.seek(0)
                    shutil.copyfileobj(content, copy)
                os.lseek(self._real, position, os.SEEK_SET)
            copy.seek(position)
            copy.flush()
            os.dup2(copy.fileno(), self._descriptor, os.get_inheritable(self._descriptor))
        if isinstance(self._binary.name, (str, os.PathLike)):
            self._view.note(os.path.abspath(self._binary.name))

    def _restore_descriptor(self) -> None:
        if not self._binary.closed:
            self._binary.flush()
            position = os.lseek(self._real, 0, os.SEEK_CUR)
            os.dup2(self._real, self._descriptor, os.get_inheritable(self._descriptor))
            self._binary.seek(0, os.SEEK_END)  # which makes it forget what it has read of the copy
            self._binary.seek(position)
        os.close(self._real)

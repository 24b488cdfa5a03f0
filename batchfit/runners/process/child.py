"""The child's side of a worker process. Imports nothing heavy, so that it guards the process from the start."""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

_HEADER = struct.Struct("!Q")
_REMOVE = """
import os, shutil, signal, sys
group = int(sys.argv[1])
group and os.killpg(group, signal.SIGSTOP)
try:
    for path in sys.argv[2:]:
        os.remove(path) if os.path.isfile(path) else shutil.rmtree(path, ignore_errors=True)
finally:
    group and os.killpg(group, signal.SIGKILL)
"""


@dataclass(frozen=True)
class Start:
    """The first message. A fork has the template's surroundings, and takes the caller's from here."""

    entry: str
    scratch: str
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    folder: str


def write_message(descriptor: int, message: object) -> None:
    body = pickle.dumps(message)
    view = memoryview(_HEADER.pack(len(body)) + body)
    while view:
        view = view[os.write(descriptor, view) :]


def read_messages(descriptor: int) -> Iterator[bytes]:
    """Pickled messages until the other side closes. Unbuffered, so that a fork inherits no held lock."""

    def read(count: int) -> bytes:
        data = bytearray()
        while len(data) < count and (chunk := os.read(descriptor, min(count - len(data), 1 << 16))):
            data += chunk
        return bytes(data) if len(data) == count else b""

    while (header := read(_HEADER.size)) and (body := read(_HEADER.unpack(header)[0])):
        yield body


class ParentConnection:
    """The line to the parent. When it closes, this process and all that it started end."""

    def __init__(self, files: list[int | str]) -> None:
        self.files = files  # as the parent gave them, under this process's numbers
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._incoming, self._outgoing = read_messages(os.dup(0)), os.dup(1)
        self._sending = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.start: Start = pickle.loads(next(self._incoming))
        os.makedirs(self.start.scratch, mode=0o700, exist_ok=True)  # another rank's overlay may have come first
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Any:
        return pickle.loads(self._requests.get())

    def send(self, kind: str, payload: object = None) -> None:
        with self._sending:
            write_message(self._outgoing, (kind, payload))

    def _listen(self) -> None:
        try:
            for body in self._incoming:
                self._requests.put(body)
        finally:
            self.end()

    def end(self) -> NoReturn:
        end_group([self.start.scratch])


def end_group(scratch: list[str]) -> NoReturn:
    """Another process halts the group and removes the scratch, which this one sees only through its overlay."""
    try:
        group = os.getpgid(0) if hasattr(os, "killpg") else 0
        subprocess.run([sys.executable, "-IS", "-c", _REMOVE, str(group), *scratch], start_new_session=True)
    finally:
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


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


def main(files: list[int | str]) -> None:
    parent = ParentConnection(files)
    start = parent.start
    sys.path[:], sys.argv[:], tempfile.tempdir = start.path, start.argv, None
    os.environ.clear()
    os.environ.update(start.environment)
    os.chdir(start.folder)
    with contextlib.suppress(OSError):
        # If the machine runs out of memory all the same, the kernel should pick this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, _, name = start.entry.partition(":")
    with importing():
        serve: Callable[[ParentConnection], None] = getattr(importlib.import_module(module), name)
    try:
        serve(parent)
    except BrokenPipeError:
        parent.end()

"""The child's side of a worker process. Imports nothing heavy, so that it guards the process from the start."""

import contextlib
import importlib
import os
import pickle
import queue
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchfit.core.collecting import importing
from batchfit.protection.confine import confine
from batchfit.protection.guard import guard_process
from batchfit.protection.spec import GuardSpec
from batchfit.runners.process.keeper import fork_under_keeper

_HEADER = struct.Struct("!Q")


@dataclass(frozen=True)
class Start:
    """The first message. A fork has the template's surroundings, and takes the caller's from here."""

    entry: str
    guard: GuardSpec | None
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
    """The line to the parent. When it closes, the keeper ends this process and all that it started."""

    def __init__(self, files: list[int | str]) -> None:
        self.files = files  # as the parent gave them, under this process's numbers
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._incoming = read_messages(os.dup(0))
        self._outgoing = os.dup(1)
        self._sending = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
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
            if not hasattr(os, "fork"):  # and so no keeper
                os._exit(1)


def main(files: list[int | str]) -> None:
    start: Start = pickle.loads(next(read_messages(0)))
    sys.path[:] = start.path
    sys.argv[:] = start.argv
    tempfile.tempdir = None
    os.environ.clear()
    os.environ.update(start.environment)
    fork_under_keeper(start.guard.folder if start.guard else None)
    if start.guard:
        real_root = f"/proc/self/fd/{os.open('/', os.O_PATH)}" if sys.platform == "linux" else ""
        confine(start.guard, start.folder)
        guard_process(start.guard).real_root = real_root
    else:
        os.chdir(start.folder)
    parent = ParentConnection(files)
    parent.send("pid", os.getpid())
    with contextlib.suppress(OSError):
        # If the machine runs out of memory all the same, the kernel should pick this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, _, name = start.entry.partition(":")
    with importing():
        serve: Callable[[ParentConnection], None] = getattr(importlib.import_module(module), name)
    try:
        serve(parent)
    except BrokenPipeError:
        os._exit(1)

"""The child's side of a worker process. Imports nothing heavy, so that it guards the process from the start."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import queue
import shutil
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

_HEADER = struct.Struct("!Q")


def write_message(descriptor: int, message: Any) -> None:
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


class Link:
    """The line to the parent. When it closes, this process and all that it started end."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._incoming, self._outgoing = os.dup(0), os.dup(1)
        self._sending = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.makedirs(scratch, mode=0o700)
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Any:
        return pickle.loads(self._requests.get())

    def send(self, kind: str, payload: Any = None) -> None:
        with self._sending:
            write_message(self._outgoing, (kind, payload))

    def _listen(self) -> None:
        try:
            for body in read_messages(self._incoming):
                self._requests.put(body)
        finally:
            self.end()

    def end(self) -> NoReturn:
        try:
            shutil.rmtree(self.scratch, ignore_errors=True)
        finally:
            if hasattr(os, "killpg"):
                os.killpg(0, signal.SIGKILL)
            os._exit(1)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and little garbage. Keep the collector off them, now and in every later pass."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(entry: str, scratch: str) -> None:
    link = Link(scratch)
    with contextlib.suppress(OSError):
        # If the machine runs out of memory all the same, the kernel should pick this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, _, name = entry.partition(":")
    with importing():
        serve: Callable[[Link], None] = getattr(importlib.import_module(module), name)
    try:
        serve(link)
    except BrokenPipeError:
        link.end()

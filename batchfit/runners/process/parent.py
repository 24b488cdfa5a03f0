"""The parent's side of a child process."""

import contextlib
import os
import pickle
import queue
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from typing import IO, Any

from batchfit.protection.locations import native
from batchfit.protection.spec import GuardSpec
from batchfit.runners.process import child
from batchfit.runners.process.interpreter import end_family, import_path, kill_group, start_interpreter
from batchfit.runners.process.template import Template

_OUTPUT_TAIL_BYTES = 32_000  # enough for the tracebacks of several ranks


class Process:
    """A child that runs ``entry(parent)`` under a keeper, and is confined if it is given a ``guard``.

    It is a fork of the template, which first imports what it safely can of ``modules``, or else a new interpreter.
    """

    def __init__(
        self,
        entry: str,
        files: Sequence[int | str] = (),
        template: Template | None = None,
        modules: Iterable[str] = (),
        quiet: bool = True,
        guard: GuardSpec | None = None,
    ) -> None:
        self._output = tempfile.TemporaryFile() if quiet else None  # noqa: SIM115
        self._last_output = ""
        their_input, requests = os.pipe()
        replies, their_output = os.pipe()
        self._requests, self._replies = open(requests, "wb", 0), open(replies, "rb", 0)  # noqa: SIM115
        with open(their_input, "rb"), open(their_output, "wb"):
            streams = [their_input, their_output, self._output.fileno() if self._output else 2]
            try:
                forked = template and template.fork([*streams, *map(int, files)], modules)
                self._child = forked or start_interpreter(child.__name__, streams, files)
            except BaseException:
                self._close_streams()
                raise
        self.pid = self._child.pid  # the keeper's, until the child has said its own
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.send(child.Start(entry, guard, import_path(), sys.argv, dict(os.environ), native.getcwd()))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # a death shows in ``exit_code``
            child.write_message(self._requests.fileno(), message)

    def receive(self, timeout: float) -> tuple[str, Any] | None:
        try:
            return pickle.loads(self._messages.get(timeout=timeout))
        except queue.Empty:
            return None

    def exit_code(self) -> int | None:
        """Set once the process has ended and all that it sent has been received."""
        code = self._child.poll()
        if code is not None:
            kill_group(self._child.pid)  # its children share the pipe, and keep it open
            self._reader.join(1)
        return code if self._messages.empty() else None

    def output_tail(self) -> str:
        if self._output is None or self._output.closed:
            return self._last_output
        return tail_of(self._output)

    def close(self) -> None:
        """End the process and its descendants, and wait until their memory is back."""
        if not self._requests.closed:
            end_family(self._child)
            self._reader.join(1)
            self._last_output = self.output_tail()
            self._close_streams()

    def _close_streams(self) -> None:
        for stream in filter(None, (self._output, self._replies, self._requests)):
            stream.close()

    def _read(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            messages = child.read_messages(self._replies.fileno())
            if first := next(messages, None):
                self.pid = pickle.loads(first)[1]
            for body in messages:
                self._messages.put(body)


def tail_of(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
    return output.read().decode(errors="replace")

"""The parent's side of a worker process."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import psutil

from batchfit.isolation.child import read_messages, write_message

# A new interpreter, not multiprocessing: that would run the user's script again unless it has a main guard.
_BOOTSTRAP = (
    "import json, sys; sys.path[:], argv, arguments = json.loads(sys.argv[1]); sys.argv[:] = argv; "
    "from batchfit.isolation.child import main; main(*arguments)"
)
_OUTPUT_TAIL_BYTES = 32_000


class Process:
    """A child that runs ``entry(link)``, with a scratch folder that goes when it does."""

    def __init__(
        self,
        entry: str,
        inherit: Sequence[int | str] = (),
        quiet: bool = True,
    ) -> None:
        # Short, because sockets made inside have a limit on their path.
        self.scratch = os.path.join(tempfile.gettempdir(), f"bf-{secrets.token_hex(4)}")
        self._output = tempfile.TemporaryFile() if quiet else None  # noqa: SIM115
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        start = [[*map(os.path.abspath, sys.path), package_root], sys.argv, [entry, self.scratch]]
        self._popen = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, json.dumps(start)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, "PYTHONFAULTHANDLER": "1"},
            pass_fds=[descriptor for descriptor in inherit if isinstance(descriptor, int)],
            start_new_session=True,  # Ctrl-C reaches only the parent, which then ends the whole group
        )
        self.pid = self._popen.pid
        self._closed = False
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, message: Any) -> None:
        assert self._popen.stdin is not None
        with contextlib.suppress(OSError):  # a death shows in ``exit_code``
            write_message(self._popen.stdin.fileno(), message)

    def receive(self, timeout: float) -> tuple[str, Any] | None:
        try:
            return pickle.loads(self._messages.get(timeout=timeout))
        except queue.Empty:
            return None

    def exit_code(self) -> int | None:
        """Set once the process has ended and all that it sent has been received."""
        code = self._popen.poll()
        if code is not None:
            # Its children share the pipe, and keep it open.
            self._kill_group()
            self._reader.join(1)
        return code if self._messages.empty() else None

    def output_tail(self) -> str:
        if self._output is None:
            return ""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
        return self._output.read().decode(errors="replace")

    def family(self) -> list[psutil.Process]:
        try:
            process = psutil.Process(self.pid)
            return [process, *process.children(recursive=True)]
        except psutil.Error:
            return []

    def close(self) -> None:
        """End the process and its descendants, and wait until their memory is back."""
        if self._closed:
            return
        family = self.family() if self._popen.poll() is None else []
        self._kill_group()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._popen.wait()
        for member in family[1:]:
            _wait_until_dead(member)
        self._reader.join(1)
        for stream in (self._popen.stdin, self._popen.stdout, self._output):
            if stream:
                stream.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._closed = True

    def _kill_group(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _read(self) -> None:
        assert self._popen.stdout is not None
        with contextlib.suppress(OSError, ValueError):
            for body in read_messages(self._popen.stdout.fileno()):
                self._messages.put(body)


def _wait_until_dead(process: psutil.Process) -> None:
    # In a container with no init, an orphan stays a zombie, which holds nothing.
    for _ in range(500):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            process.wait(0.01)
            return
        except psutil.TimeoutExpired:
            continue
        except psutil.Error:
            return

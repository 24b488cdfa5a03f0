"""``run_isolated``: one function call in a process of its own."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle

from batchfit.errors import CannotSendError, InputError, WorkloadError
from batchfit.failures import classify_death
from batchfit.isolation.child import Link, importing
from batchfit.isolation.culprit import find_culprit, pickles
from batchfit.isolation.modules import CodePickler, adopt_callers_code
from batchfit.isolation.process import Process

Value = TypeVar("Value")

# For exit handlers, such as a logger's last upload.
_EXIT_SECONDS = 600


def run_isolated(function: Callable[..., Value], *args: Any, **kwargs: Any) -> Value:
    """Call ``function(*args, **kwargs)`` in a new process, and return its value or raise its error.

    All memory that the call took is back when this returns, however it ended. A crash raises ``WorkloadError``.
    """
    if not callable(function):
        raise InputError(f"function must be callable, not a {type(function).__name__}.")
    with contextlib.closing(IsolatedCall(quiet=False)) as call:
        return call.run(function, *args, **kwargs)


class ProcessDiedError(WorkloadError):
    """The process ended without returning or raising."""


class RemoteTraceback(Exception):
    """Shown as the cause of an error that was raised in another process."""


class IsolatedCall:
    """A process for one call. It can be started early, to do its imports."""

    def __init__(self, quiet: bool, preload: Sequence[str] = (), cancelled: threading.Event | None = None) -> None:
        self._quiet, self._cancelled = quiet, cancelled
        output = None if quiet or os.name == "nt" else os.dup(1)
        try:
            self._process = Process(f"{__name__}:serve", [output] if output else [], quiet=quiet)
        finally:
            if output:
                os.close(output)
        self._process.send((output, preload))

    def run(self, function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        self._process.send(_pack(function, args, kwargs))
        while (message := self._process.receive(0.05)) is None:
            if self._cancelled and self._cancelled.is_set():
                raise KeyboardInterrupt
            if (code := self._process.exit_code()) is not None:
                died = classify_death(code, self._process.output_tail(), on_cpu=False)
                raise ProcessDiedError(died.message.replace("worker", "isolated process"), traceback=died.traceback)
        deadline = time.monotonic() + (0 if self._quiet else _EXIT_SECONDS)
        while self._process.exit_code() is None and time.monotonic() < deadline:
            time.sleep(0.02)

        kind, (pickled, summary, remote_traceback) = message
        if kind == "value":
            return pickle.loads(pickled)
        try:
            error = pickle.loads(pickled)
        except Exception:  # its constructor takes other arguments than it stores
            raise WorkloadError(summary, traceback=remote_traceback) from None
        raise error from RemoteTraceback(f"\n\n{remote_traceback}")

    def close(self) -> None:
        self._process.close()


def _pack(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    stream = io.BytesIO()
    pickler = CodePickler(stream)
    try:
        pickler.dump((function, args, kwargs))
    except Exception as error:
        culprit = find_culprit({"function": function, "args": args, "kwargs": kwargs}, CodePickler)
        raise CannotSendError(f"{culprit} cannot be sent to another process ({error}).") from None
    state = importlib.import_module("batchfit.isolation.torch_state").capture() if "torch" in sys.modules else None
    return pickler.module_files, state, stream.getvalue()


def serve(link: Link) -> None:
    output, preload = link.receive()
    if output:
        os.dup2(output, 1)
    with importing():
        for name in preload:
            importlib.import_module(name)
    module_files, state, call = link.receive()
    adopt_callers_code(module_files)
    try:
        if state:
            importlib.import_module("batchfit.isolation.torch_state").apply(state)
        function, args, kwargs = pickle.loads(call)
        value = function(*args, **kwargs)
        if not pickles(value, CodePickler):
            culprit = find_culprit({"The value": value}, CodePickler)
            raise CannotSendError(f"{culprit} cannot be sent back to the caller.")
        link.send("value", (cloudpickle.dumps(value), "", ""))
    except BaseException as error:
        pickled = cloudpickle.dumps(error) if pickles(error, CodePickler) else b""
        link.send("error", (pickled, f"{type(error).__name__}: {error}", traceback.format_exc()))

"""``run_isolated``: one function call in a process of its own."""

import contextlib
import io
import logging
import math
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from batchfit.core.errors import CannotSendError, InputError, WorkloadError
from batchfit.core.log import logger, logging_to
from batchfit.core.records import Outcome, Protection
from batchfit.core.settings import Paths
from batchfit.protection.obstacles import BeyondOverlays
from batchfit.protection.patching import active_view
from batchfit.protection.scratch import Scratch, strongest_level
from batchfit.protection.spec import GuardSpec
from batchfit.runners.pickling.code import CodePickler, adopt_callers_code
from batchfit.runners.pickling.culprit import find_culprit, pickles
from batchfit.runners.process.child import ParentConnection
from batchfit.runners.process.parent import Process
from batchfit.runners.process.template import Template, current
from batchfit.trial.failures import classify_death

Value = TypeVar("Value")

# For exit handlers, such as a logger's last upload.
_EXIT_SECONDS = 600
_INTERRUPT_SECONDS = 10  # for a search to end its workers


def run_isolated(function: Callable[..., Value], *args: object, **kwargs: object) -> Value:
    """Call ``function(*args, **kwargs)`` in a new process, and return its value or raise its error.

    All memory that the call took is back when this returns, however it ended. A crash raises ``WorkloadError``.
    """
    if not callable(function):
        raise InputError(f"function must be callable, not a {type(function).__name__}.")
    with contextlib.closing(_IsolatedCall()) as call:
        return call.run(function, *args, **kwargs)


def run_guarded(
    function: Callable[[], Value],
    allowed: Paths | None,
    template: Template | None = None,
    cancelled: threading.Event | None = None,
    quiet: bool = True,
) -> Value:
    """For a factory and the search that it feeds. With a template it runs in a fork, whose searches use that too."""

    def attempt(strongest: Protection) -> Value:
        with (
            contextlib.closing(Scratch(allowed, strongest)) as scratch,
            contextlib.closing(_IsolatedCall(scratch.spec, template, cancelled, quiet)) as call,
        ):
            return call.run(function)

    try:
        return attempt(strongest_level())
    except BeyondOverlays:
        return attempt(Protection.DENIED)


class ProcessDiedError(WorkloadError):
    """The process ended without returning or raising."""

    ran_out_of_memory = False


class RemoteTraceback(Exception):
    """Shown as the cause of an error that was raised in another process."""


class _IsolatedCall:
    """A process for one call: a real run, or one under a guard."""

    def __init__(
        self,
        guard: GuardSpec | None = None,
        template: Template | None = None,
        cancelled: threading.Event | None = None,
        quiet: bool = False,
    ) -> None:
        self._is_guarded = guard is not None
        self._cancelled = cancelled
        self._forwards_interrupt = self._is_guarded and not quiet  # so that a search can show its trials so far
        with contextlib.ExitStack() as copies:
            files = [template.connection.fileno()] if template else []
            if not guard and os.name != "nt":
                files = [os.dup(1)]
                copies.callback(os.close, files[0])
            self._process = Process(f"{__name__}:serve", files, template, ["batchfit.finder"], quiet, guard)

    def run(self, function: Callable[..., Value], /, *args: object, **kwargs: object) -> Value:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        self._process.send(_pack(function, args, kwargs, is_check=self._is_guarded))
        try:
            message = self._answer()
        except KeyboardInterrupt:
            if self._forwards_interrupt:
                with contextlib.suppress(ProcessDiedError, OSError):
                    os.kill(self._process.pid, signal.SIGINT)
                    self._answer(deadline=time.monotonic() + _INTERRUPT_SECONDS)
            raise
        deadline = time.monotonic() + (0 if self._is_guarded else _EXIT_SECONDS)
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

    def _answer(self, deadline: float = math.inf) -> tuple[str, Any]:
        while (message := self._process.receive(0.05)) is None or message[0] == "log":
            if message:
                logger.info("%s", message[1])
            if (self._cancelled and self._cancelled.is_set()) or time.monotonic() > deadline:
                raise KeyboardInterrupt
            if (code := self._process.exit_code()) is not None:
                died = classify_death(code, self._process.output_tail())
                error = ProcessDiedError(died.message.replace("worker", "isolated process"), traceback=died.traceback)
                error.ran_out_of_memory = died.outcome is not Outcome.ERROR
                raise error
        return message

    def close(self) -> None:
        self._process.close()


def _pack(function: object, args: object, kwargs: object, is_check: bool) -> object:
    stream = io.BytesIO()
    pickler = CodePickler(stream)
    try:
        pickler.dump((function, args, kwargs))
    except Exception as error:
        culprit = find_culprit({"function": function, "args": args, "kwargs": kwargs}, CodePickler)
        raise CannotSendError(f"{culprit} cannot be sent to another process ({error}).") from None
    state = None
    if "torch" in sys.modules:
        from batchfit.runners.torch_settings import TorchSettings

        state = TorchSettings.capture(stands_in=is_check)
        for warning in state.warnings:
            warnings.warn(f"batchfit: {warning}", stacklevel=2)
    return pickler.module_files, state, stream.getvalue(), logger.isEnabledFor(logging.INFO)


class _Forwarding(logging.Handler):
    """To the caller's own logger."""

    def __init__(self, parent: ParentConnection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send("log", record.getMessage())


def serve(parent: ParentConnection) -> None:
    for descriptor in map(int, parent.files):
        if active_view():
            current.set(Template(socket.socket(fileno=descriptor)))
        else:
            os.dup2(descriptor, 1)
    module_files, state, call, is_logged = parent.receive()
    adopt_callers_code(module_files)
    try:
        if state:
            state.apply()
        function, args, kwargs = pickle.loads(call)
        with logging_to(_Forwarding(parent)) if is_logged else contextlib.nullcontext():
            value = function(*args, **kwargs)
        if not pickles(value, CodePickler):
            culprit = find_culprit({"The value": value}, CodePickler)
            raise CannotSendError(f"{culprit} cannot be sent back to the caller.")
        parent.send("value", (cloudpickle.dumps(value), "", ""))
    except BaseException as error:
        pickled = cloudpickle.dumps(error) if pickles(error, CodePickler) else b""
        parent.send("error", (pickled, f"{type(error).__name__}: {error}", traceback.format_exc()))

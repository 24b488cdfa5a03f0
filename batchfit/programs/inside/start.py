"""The first thing that each interpreter of a trial runs. It imports no torch, and waits for the program to do so."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from batchfit.core.collecting import importing
from batchfit.core.import_hook import Execute, ImportHook
from batchfit.core.records import Protection
from batchfit.programs.inside import audit
from batchfit.programs.inside.accesses import Accesses
from batchfit.programs.inside.edited_sources import run_edited_sources
from batchfit.programs.inside.import_log import ImportLog
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.preparation import Preparation
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Order
from batchfit.protection.guard import guard_process
from batchfit.protection.spec import LAUNCHING_VARIABLE, GuardSpec
from batchfit.report.text import place
from batchfit.trial.failures import classify

if TYPE_CHECKING:
    from batchfit.programs.inside.trial import ProgramTrial


def start() -> None:
    WatchedProcess(GuardSpec.from_environment()).start()


class WatchedProcess:
    """Guards its interpreter, and notes what that reads. It becomes a part of the trial only if it imports torch."""

    def __init__(self, guard: GuardSpec) -> None:
        self._mailbox = Mailbox(guard.folder)
        self._order: Order = next(iter(self._mailbox.read("order").values()))
        is_first = self._order.logs_imports and os.getppid() == os.getsid(0)  # the keeper leads the session
        self._imports = ImportLog(self._mailbox) if is_first else None
        self._view = guard_process(guard)
        self._tracer = LineTracer(self._on_error)
        self._trial: ProgramTrial | None = None
        self._accesses = Accesses(guard)
        self._preparation = Preparation()

    def start(self) -> None:
        self._enlist()
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_NoInput(self)))
        sys.meta_path.insert(0, ImportHook({"torch"}, self._import_torch))
        self._tracer.spare_imports()
        self._accesses.install()
        if self._imports:
            self._imports.install()
        if self._view.level is not Protection.REDIRECTED:
            run_edited_sources(self._view)
        audit.listen("sys.excepthook", lambda hook, kind, error, frames: self._on_uncaught(error))
        audit.listen("import", lambda *_: self._preparation.note_import())
        atexit.register(self._at_exit)
        exit_at_once = os._exit

        def report_and_exit(status: int) -> NoReturn:
            self._at_exit()
            exit_at_once(status)

        os._exit = report_and_exit
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        if "torch" in sys.modules:  # a hook of the environment has imported it already
            self._note_torch()
            self._trial = self._new_trial()
        self._trace_lines()

    def refuse_input(self) -> NoReturn:
        frames = [
            frame for frame in traceback.extract_stack() if os.path.abspath(frame.filename) in self._tracer.sources
        ]
        where = f" at {place(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
        self._mailbox.post(
            "refusal",
            f"The program waits on standard input{where}, and a trial has none. Give it that answer or data in an "
            "argument or a file.",
        )
        while True:
            time.sleep(1)

    def _import_torch(self, execute: Execute, module: ModuleType) -> None:
        if self._trial:
            return execute(module)
        self._note_torch()
        if self._imports:
            self._imports.offer()
        self._tracer.stop()  # it would only slow the import
        try:
            with importing():
                execute(module)
                self._trial = self._new_trial()
        finally:
            self._trace_lines()

    def _note_torch(self) -> None:
        self._mailbox.post("torch")
        os.environ.pop(LAUNCHING_VARIABLE, None)

    def _new_trial(self) -> ProgramTrial:
        from batchfit.programs.inside.trial import ProgramTrial

        trial = ProgramTrial(self._order, self._mailbox, self._view, self._tracer, self._preparation, self._accesses)
        trial.imports = self._imports
        return trial

    def _trace_lines(self) -> None:
        if not self._order.request.is_timing:
            self._tracer.start()

    def _enlist(self) -> None:
        self._mailbox.post("boot")
        with contextlib.suppress(OSError):
            # If the machine runs out of memory all the same, the kernel should pick this process.
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.Thread(target=self._listen_for_stop, daemon=True).start()

    def _listen_for_stop(self) -> None:
        while True:
            with contextlib.suppress(MemoryError, OSError):  # this process may be at its limit
                time.sleep(0.25)
                if self._trial and self._mailbox.senders("stop"):
                    self._trial.stop_from_another_thread()

    def _after_fork(self) -> None:
        """A fork made before the run begins may be a rank. Later ones only help, as a loader's workers do."""
        if self._trial and self._trial.has_begun:
            self._accesses.become_worker()
            self._trial.leave()
            self._trial = None
        else:
            self._enlist()

    def _on_error(self, error: BaseException) -> None:
        if self._trial:
            self._trial.on_error(error)

    def _on_uncaught(self, error: BaseException) -> None:
        failure = self._trial.classify(error) if self._trial else classify(error)
        if self._trial:
            self._trial.halt_if_only_stopped(error, failure)
        self._mailbox.post("error", failure)
        if self._trial and self._trial.has_begun:
            self._trial.halt(failure)

    def _at_exit(self) -> None:
        if self._trial:
            self._trial.finish()
        # Only then, as objects that end out of order print errors, and otherwise the output is read.
        if self._trial and self._trial.has_fitted:
            gc.freeze()  # Python's last collections would take seconds, with torch loaded


class _NoInput(io.RawIOBase):
    def __init__(self, process: WatchedProcess) -> None:
        self._process = process

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, _: object) -> int:
        self._process.refuse_input()

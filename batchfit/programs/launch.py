"""Run a program once, as a trial, and watch it from outside."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchfit.core import host, interrupts
from batchfit.core.commands import flag_against_loading, is_python
from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.programs import become
from batchfit.programs.command import Command
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Order, Report
from batchfit.protection.locations import native
from batchfit.protection.spec import BOOT, GuardSpec
from batchfit.report import messages
from batchfit.report import programs as prose
from batchfit.runners.process.child import write_message
from batchfit.runners.process.interpreter import Child, end_family, family_of, start_interpreter
from batchfit.runners.process.parent import tail_of
from batchfit.runners.watch import Timeouts, too_large

_POLL_SECONDS = 0.1
_IMPORT_SECONDS = 60.0
# How long the other ranks get to report, once one has failed and once one has run out of time.
_GRACE_SECONDS = {True: 2.0, False: 30.0}


@dataclass(frozen=True)
class Ending:
    """All that a run left. ``failure`` is set if it had to be stopped from outside."""

    reports: list[Report]
    errors: list[Failure]  # uncaught, in processes that have no report
    failure: Failure | None
    exit_code: int | None
    imported_torch: bool
    output: str
    has_merged_files: bool
    pid: int
    seconds: float
    longest_silence: float
    left_nothing_running: bool


class Launch:
    def __init__(self, command: Command, order: Order, guard: GuardSpec, timeouts: Timeouts) -> None:
        self._words = command.filled(order.request.size, order.request.accumulation_steps)
        self._descriptors, self._order, self._timeouts = command.descriptors, order, timeouts
        self._guard, self._mailbox = guard, Mailbox(guard.folder)
        self._started = self._heard_at = time.monotonic()
        self._beats: dict[int, tuple[int | None, bool, float]] = {}
        self._longest_silence = 0.0
        self._without_recorder: dict[int, float] = {}  # since when, by process

    def run(self) -> Ending:
        self._mailbox.create()
        self._mailbox.post("order", self._order)
        their_input, lifeline = os.pipe()
        with open(Path(self._guard.folder, "output"), "w+b") as output, open(lifeline, "wb"):
            with open(their_input, "rb"):
                child = start_interpreter(
                    become.__name__, [their_input, output.fileno(), output.fileno()], self._descriptors
                )
            try:
                with contextlib.suppress(BrokenPipeError):  # its exit code tells
                    write_message(lifeline, self._start_message())
                failure, code = self._watch(child), child.poll()
            finally:
                is_clean = end_family(child)
            text = tail_of(output)
        reports = self._mailbox.read("report")
        return Ending(
            sorted(reports.values(), key=lambda report: report.rank),
            [error for pid, error in self._mailbox.read("error").items() if pid not in reports],
            failure,
            code,
            bool(self._mailbox.senders("torch")),
            text,
            bool(self._mailbox.senders("merged")),
            child.pid,
            time.monotonic() - self._started,
            self._longest_silence,
            is_clean,
        )

    def _start_message(self) -> object:
        variables = self._guard.booting("batchfit.programs.inside.start", os.environ | {"PYTHONFAULTHANDLER": "1"})
        words = list(self._words)
        if os.path.basename(words[0]) == "env":
            words = [w.replace("=", f"={BOOT}{os.pathsep}", 1) if w.startswith("PYTHONPATH=") else w for w in words]
        return words, variables, self._guard, native.getcwd()

    def _watch(self, child: Child) -> Failure | None:
        reserve_bytes, last_call = host.reserve_bytes(), None
        while child.poll() is None:
            with interrupts.allowed():
                time.sleep(_POLL_SECONDS)
            self._listen()
            if refusal := next(iter(self._mailbox.read("refusal").values()), None) or self._unwatched_python(child):
                return Failure(Outcome.ERROR, refusal, bad_input=True)
            if last_call is None and (halts := self._mailbox.read("halt")):
                last_call = time.monotonic() + _GRACE_SECONDS[any(halts.values())]
                self._mailbox.post("stop")
            if last_call is not None:
                reported = self._mailbox.senders("report")
                if time.monotonic() > last_call or all(pid in reported or not _is_alive(pid) for pid in self._beats):
                    return None
            elif failure := self._overdue() or self._too_large(child, reserve_bytes):
                return failure
        refusal = next(iter(self._mailbox.read("refusal").values()), None)
        return Failure(Outcome.ERROR, refusal, bad_input=True) if refusal else None

    def _listen(self) -> None:
        if (beats := self._mailbox.read("beat")) != self._beats:
            now = time.monotonic()
            if self._beats and not self._is_busy():
                self._longest_silence = max(self._longest_silence, now - self._heard_at)
            self._beats, self._heard_at = beats, now

    def _is_busy(self) -> bool:
        return any(is_busy for _, is_busy, _ in self._beats.values())

    def _overdue(self) -> Failure | None:
        now, timeout = time.monotonic(), self._timeouts.timeout
        if now - self._started > (timeout or _IMPORT_SECONDS) and not self._mailbox.senders("torch"):
            return Failure(Outcome.ERROR, prose.NO_TORCH_YET.format(seconds=now - self._started), bad_input=True)
        if timeout is not None:
            message, is_late = messages.PAST_TIMEOUT.format(seconds=timeout), now - self._started > timeout
        else:
            # A program may prepare or save for minutes between steps, which a scout's silences do not bound.
            size = self._order.request.size if self._beats else None
            allowed = max(self._timeouts.silence_allowed(size, self._is_busy()), 4 * Timeouts.LEAST_SECONDS)
            message, is_late = messages.NO_PROGRESS.format(seconds=allowed), now - self._heard_at > allowed
        return Failure(Outcome.TIMEOUT, message, ambiguous=True) if is_late else None

    def _too_large(self, child: Child, reserve_bytes: int) -> Failure | None:
        # Ranks can be each other's children, and then each has only its own limit.
        pid, (host_cap_bytes, *_) = next(iter(self._beats.items())) if len(self._beats) == 1 else (child.pid, [None])
        return too_large(pid, host_cap_bytes, reserve_bytes)

    def _unwatched_python(self, child: Child) -> str | None:
        """An interpreter without the recorder would run for real, so it is ended before it has imported much."""
        booted = set(self._mailbox.senders("boot"))
        for member in family_of(child.pid)[1:]:
            with contextlib.suppress(psutil.Error):
                if member.pid in booted or not is_python(member.exe()) or booted & {p.pid for p in member.parents()}:
                    continue
                words, variables = member.cmdline(), member.environ()
                if any(become.__name__ in word for word in words):  # it has yet to become the program
                    continue
                flag = flag_against_loading(words)
                if not flag and BOOT in variables.get("PYTHONPATH", BOOT * (not variables)):
                    continue
                # Tools such as uv ask an isolated interpreter for its version, which takes a moment.
                if time.monotonic() - self._without_recorder.setdefault(member.pid, time.monotonic()) >= 0.3 * bool(
                    flag
                ):
                    return prose.CANNOT_LOAD.format(cause=f"is started with {flag}" if flag else prose.PATH_REPLACED)
        return None


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False

"""Run a program once, as a trial, and watch it from outside."""

import contextlib
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from batchfit.core import interrupts
from batchfit.core.commands import flag_against_loading, is_python
from batchfit.core.records import Outcome
from batchfit.core.requests import Beat, Failure
from batchfit.programs import become
from batchfit.programs.command import Command
from batchfit.programs.journal import Journal
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Inputs, Order, Report
from batchfit.programs.warm_start import WarmStart
from batchfit.protection.locations import native
from batchfit.protection.scratch import view_of
from batchfit.protection.spec import BOOT, LAUNCHING_VARIABLE, GuardSpec
from batchfit.report import programs as prose
from batchfit.runners.process.child import write_message
from batchfit.runners.process.interpreter import Child, end_family, family_of, start_interpreter
from batchfit.runners.process.parent import tail_of
from batchfit.runners.watchdog import GRACE_SECONDS, POLL_SECONDS, Timeouts, Watchdog

_IMPORT_SECONDS = 60.0  # a command that has not imported torch by then is hardly a training program
_END_POLL_SECONDS = 0.01
_REPORT_SECONDS = 30.0  # for the other ranks' replays, once one has stopped with no failure
_VERSION_QUERY_SECONDS = 0.3  # tools such as uv ask an isolated interpreter for its version, which takes a moment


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
    inputs: Inputs


class Launch:
    """One run. The program's processes post their beats and reports in the mailbox, and none outlives ``run``."""

    def __init__(self, command: Command, order: Order, guard: GuardSpec, timeouts: Timeouts, warm: WarmStart) -> None:
        sizes = order.request.size, order.request.accumulation_steps, order.request.eval_size
        self._words = command.filled(*sizes)
        self._files = command.edited_files(*sizes)
        self._variables = dict(command.variables)
        self._descriptors = command.descriptors
        self._order = replace(order, attachments=command.attachments, logs_imports=warm.is_wanted)
        self._warm = warm
        self._guard = guard
        self._mailbox = Mailbox(guard.folder)
        self._watchdog = Watchdog(timeouts, order.request.size)
        self._beats: dict[int, tuple[Beat, float]] = {}  # with their times, by process
        self._is_one_python = False  # which guards all that it starts
        self._without_recorder: dict[int, float] = {}  # since when, by process

    def run(self) -> Ending:
        self._mailbox.create()
        self._mailbox.post("order", self._order)
        their_input, lifeline = os.pipe()
        with open(Path(self._guard.folder, "output"), "w+b") as output, open(lifeline, "wb"):
            with open(their_input, "rb"):
                streams = [their_input, output.fileno(), output.fileno()]
                child = self._warm.fork(self._words, streams)
                child = child or start_interpreter(become.__name__, streams, self._descriptors)
            try:
                with contextlib.suppress(BrokenPipeError):  # its exit code tells
                    write_message(lifeline, self._start_message())
                failure = self._watch(child)
                code = child.poll()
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
            self._watchdog.seconds,
            self._watchdog.longest_silence,
            is_clean,
            self._inputs(list(reports.values())),
        )

    def _inputs(self, reports: list[Report]) -> Inputs:
        written = frozenset(path for path, _ in view_of(self._guard).lasting_changes())
        inputs = Journal(self._guard.folder).inputs() | Inputs(written=written)
        for report in reports:
            inputs |= report.inputs
        return inputs

    def _start_message(self) -> object:
        added = {"PYTHONFAULTHANDLER": "1", LAUNCHING_VARIABLE: "1"}
        variables = self._guard.booting("batchfit.programs.inside.start", os.environ | self._variables | added)
        words = list(self._words)
        if os.path.basename(words[0]) == "env":
            words = [w.replace("=", f"={BOOT}{os.pathsep}", 1) if w.startswith("PYTHONPATH=") else w for w in words]
        return words, variables, self._files, self._guard, native.getcwd()

    def _watch(self, child: Child) -> Failure | None:
        last_call = None
        while child.poll() is None:
            _wait_until_next_look(child)
            self._listen()
            self._warm.follow(self._mailbox, self._words, os.environ | self._variables)
            if refusal := next(iter(self._mailbox.read("refusal").values()), None) or self._unwatched_python(child):
                return Failure(Outcome.ERROR, refusal, bad_input=True)
            if last_call is None and (halts := self._mailbox.read("halt")):
                last_call = time.monotonic() + (GRACE_SECONDS if any(halts.values()) else _REPORT_SECONDS)
                self._mailbox.post("stop")
            if last_call is not None:
                reported = self._mailbox.senders("report")
                if time.monotonic() > last_call or all(pid in reported or not _is_alive(pid) for pid in self._beats):
                    return None
            elif failure := self._without_torch() or self._watchdog.reason_to_stop(next(iter(self._beats), child.pid)):
                return failure
        refusal = next(iter(self._mailbox.read("refusal").values()), None)
        return Failure(Outcome.ERROR, refusal, bad_input=True) if refusal else None

    def _listen(self) -> None:
        if (beats := self._mailbox.read("beat")) == self._beats:
            return
        self._beats = beats
        first, *others = (beat for beat, _ in beats.values())
        # Ranks can be each other's children, and then each has only its own limit.
        caps_host = first.caps_host and not others
        is_busy = any(beat.is_busy for beat in (first, *others))
        scanning = max(beat.scanning for beat in (first, *others))
        self._watchdog.hear(Beat(first.cap_bytes, caps_host, is_busy, scanning, first.stage))

    def _without_torch(self) -> Failure | None:
        seconds = self._watchdog.seconds
        if seconds <= (self._order.settings.timeout or _IMPORT_SECONDS) or self._mailbox.senders("torch"):
            return None
        message = (
            f"The command had not imported torch after {seconds:.0f} s. If it is only slow to start, pass timeout."
        )
        return Failure(Outcome.ERROR, message, bad_input=True)

    def _unwatched_python(self, child: Child) -> str | None:
        """An interpreter without the recorder would run for real, so it is ended before it has imported much."""
        booted = set(self._mailbox.senders("boot"))
        if self._is_one_python:
            return None
        members = family_of(child.pid)[1:]
        self._is_one_python = len(members) == 1 and members[0].pid in booted
        for member in members:
            with contextlib.suppress(psutil.Error):
                if member.pid in booted or not is_python(member.exe()) or booted & {p.pid for p in member.parents()}:
                    continue
                words = member.cmdline()
                variables = member.environ()
                if any(become.__name__ in word for word in words):  # it has yet to become the program
                    continue
                flag = flag_against_loading(words)
                if not flag and (not variables or BOOT in variables.get("PYTHONPATH", "")):
                    continue
                seconds = time.monotonic() - self._without_recorder.setdefault(member.pid, time.monotonic())
                if not flag:
                    return prose.cannot_load("PYTHONPATH replaced")
                if seconds >= _VERSION_QUERY_SECONDS:
                    return prose.cannot_load(flag)
        return None


def _wait_until_next_look(child: Child) -> None:
    """Or until it ends."""
    until = time.monotonic() + POLL_SECONDS
    while child.poll() is None and time.monotonic() < until:
        with interrupts.allowed():
            time.sleep(_END_POLL_SECONDS)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False

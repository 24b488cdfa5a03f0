"""Run a program once, as a trial, and watch it from outside."""

import contextlib
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchfit.core import host, interrupts
from batchfit.core.errors import InputError
from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.programs import mailbox
from batchfit.programs.command import Command, flag_against_loading, is_python
from batchfit.programs.records import Order, Report
from batchfit.protection.overlay import Overlay
from batchfit.report import messages
from batchfit.report import programs as prose
from batchfit.runners.process.interpreter import end_family, family_of
from batchfit.runners.watch import Timeouts, too_large

_BOOT = str(Path(__file__).absolute().with_name("boot"))
_POLL_SECONDS = 0.1
_IMPORT_SECONDS = 60.0
# How long the other ranks get to report, once one has failed and once one has run out of time.
_GRACE_SECONDS = {True: 2.0, False: 30.0}
_OUTPUT_TAIL_BYTES = 32_000


@dataclass(frozen=True)
class Ending:
    """All that a run left. ``failure`` is set if it had to be stopped from outside."""

    reports: list[Report]
    errors: list[Failure]  # uncaught, in processes that have no report
    failure: Failure | None
    exit_code: int | None
    imported_torch: bool
    output: str
    held_back: tuple[str, ...]
    pid: int
    seconds: float
    longest_silence: float
    left_nothing_running: bool


class Launch:
    def __init__(self, command: Command, order: Order, timeouts: Timeouts) -> None:
        self._words = command.filled(order.request.size, order.request.accumulation_steps)
        self._descriptors, self._order, self._timeouts = command.descriptors, order, timeouts
        self._folder = Path(order.overlay.folder)
        self._mailbox = mailbox.Mailbox(str(self._folder / "mail"))
        self._started = self._heard_at = time.monotonic()
        self._beats: dict[int, tuple[int | None, bool, float]] = {}
        self._longest_silence = 0.0
        self._family: set[psutil.Process] = set()
        self._without_recorder: dict[int, float] = {}  # since when, by process

    def run(self) -> Ending:
        self._mailbox.create()
        self._mailbox.post("order", self._order)
        overlay = Overlay(self._order.overlay)
        try:
            with open(self._folder / "output", "w+b") as output:
                child = self._start(output.fileno())
                try:
                    failure, code = self._watch(child), child.poll()
                finally:
                    is_clean = self._end(child)
                output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
                text = output.read().decode(errors="replace")
            reports = self._mailbox.read("report")
            return Ending(
                sorted(reports.values(), key=lambda report: report.rank),
                [error for pid, error in self._mailbox.read("error").items() if pid not in reports],
                failure,
                code,
                bool(self._mailbox.senders("torch")),
                text,
                tuple(overlay.held_back()),
                child.pid,
                time.monotonic() - self._started,
                self._longest_silence,
                is_clean,
            )
        finally:
            overlay.locations.any_changed()
            for path in (*overlay.locations.own, str(self._folder)):
                shutil.rmtree(path, ignore_errors=True) if os.path.isdir(path) else Path(path).unlink(missing_ok=True)

    def _start(self, output: int) -> subprocess.Popen[bytes]:
        path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, mailbox.VARIABLE: str(self._mailbox.folder), "PYTHONFAULTHANDLER": "1"}
        words = list(self._words)
        if os.path.basename(words[0]) == "env":
            words = [w.replace("=", f"={_BOOT}{os.pathsep}", 1) if w.startswith("PYTHONPATH=") else w for w in words]
        try:
            return subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | variables,
                pass_fds=self._descriptors,
                start_new_session=True,  # Ctrl-C reaches only the caller, which then ends them all
            )
        except OSError as error:
            raise InputError(f"{words[0]} cannot be started: {error}.") from None

    def _watch(self, child: subprocess.Popen[bytes]) -> Failure | None:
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

    def _too_large(self, child: subprocess.Popen[bytes], reserve_bytes: int) -> Failure | None:
        # Ranks can be each other's children, and then each has only its own limit.
        pid, (host_cap_bytes, *_) = next(iter(self._beats.items())) if len(self._beats) == 1 else (child.pid, [None])
        return too_large(pid, host_cap_bytes, reserve_bytes)

    def _unwatched_python(self, child: subprocess.Popen[bytes]) -> str | None:
        """An interpreter without the recorder would run for real, so it is ended before it has imported much."""
        family = family_of(child.pid)
        self._family.update(family)
        booted = set(self._mailbox.senders("boot"))
        for member in family:
            with contextlib.suppress(psutil.Error):
                if member.pid in booted or not is_python(member.exe()) or booted & {p.pid for p in member.parents()}:
                    continue
                flag, variables = flag_against_loading(member.cmdline()), member.environ()
                if not flag and _BOOT in variables.get("PYTHONPATH", _BOOT * (not variables)):
                    continue
                # Tools such as uv ask an isolated interpreter for its version, which takes a moment.
                if time.monotonic() - self._without_recorder.setdefault(member.pid, time.monotonic()) >= 0.3 * bool(
                    flag
                ):
                    return prose.CANNOT_LOAD.format(cause=f"is started with {flag}" if flag else prose.PATH_REPLACED)
        return None

    def _end(self, child: subprocess.Popen[bytes]) -> bool:
        """Also those that left the family, as a launcher's ranks do when it dies. True if none is left."""
        for pid in self._mailbox.senders("boot"):
            with contextlib.suppress(psutil.Error):
                if psutil.Process(pid).environ().get(mailbox.VARIABLE) == str(self._mailbox.folder):
                    self._family.update(family_of(pid))
        end_family(child)
        for member in self._family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        deadline = time.monotonic() + 10
        while (left := any(m.is_running() and _is_alive(m.pid) for m in self._family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return not left


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False

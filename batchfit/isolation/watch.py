"""Wait for workers to answer, and stop those that hang or take too much of the host's memory."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from batchfit import host
from batchfit.failures import Failure, classify_death
from batchfit.isolation.peers import Peers
from batchfit.isolation.process import Process
from batchfit.job import Report
from batchfit.records import Outcome
from batchfit.units import format_bytes

_POLL_SECONDS = 0.1
# Once a rank has failed, the others get this long to report an error of their own.
_GRACE_SECONDS = 2.0
_STOPPED = Failure(Outcome.ERROR, "Stopped because another rank failed.", ruins_process=True, symptom=True)


@dataclass
class Patience:
    """How long a worker may stay silent. It sends a heartbeat at every phase of every step."""

    UNKNOWN_SECONDS = 900.0
    COMPILING_SECONDS = 3600.0
    LEAST_SECONDS = 30.0
    FACTOR = 10

    timeout: float | None = None  # the user's limit on a whole trial
    _slowest: dict[int, float] = field(default_factory=dict)  # the longest silence in a trial that fitted, by size

    def learn(self, size: int, silence: float) -> None:
        self._slowest[size] = max(silence, self._slowest.get(size, 0.0))

    def silence_allowed(self, size: int | None, compiling: bool) -> float:
        if compiling:
            return self.COMPILING_SECONDS
        if size is None or not self._slowest:
            return self.UNKNOWN_SECONDS
        # At worst, time grows in proportion to the size.
        largest = max(self._slowest)
        expected = max(*self._slowest.values(), self._slowest[largest] * size / largest)
        return max(
            self.LEAST_SECONDS,
            min(self.FACTOR * expected, self.FACTOR * max(self._slowest.values()) + self.UNKNOWN_SECONDS),
        )


@dataclass
class Wait:
    """One worker's progress on one request."""

    process: Process
    heard_at: float = field(default_factory=time.monotonic)
    longest_silence: float = 0.0
    cap_bytes: int | None = None
    compiling: bool = False
    kind: str = ""
    answer: Any = None

    @property
    def failed(self) -> bool:
        return self.kind != "" and (
            self.kind != "done" or (isinstance(self.answer, Report) and not self.answer.trial.fits)
        )

    def stop(self, failure: Failure) -> None:
        self.process.close()
        self.kind, self.answer = "failed", failure


def wait_for(
    processes: Sequence[Process],
    patience: Patience,
    size: int | None,
    on_cpu: bool,
    peers: Peers | None,
    extra: float = 0,
) -> list[Wait]:
    """Until every worker has answered or been stopped. ``size`` is None while workers start, for ``extra`` longer."""
    waits = [Wait(process) for process in processes]
    started, failed_at = time.monotonic(), None
    reserve_bytes = host.reserve_bytes()
    while pending := [wait for wait in waits if not wait.kind]:
        for wait in pending:
            _listen(wait, on_cpu, _POLL_SECONDS / len(pending))
            if not wait.kind and (
                failure := _overdue(wait, patience, size, started, extra) or _too_large(wait, on_cpu, reserve_bytes)
            ):
                wait.stop(failure)
        if failed_at is None and (any(wait.failed for wait in waits) or (peers and peers.alarmed())):
            failed_at = time.monotonic()
            if peers:
                peers.raise_alarm()
        if failed_at is not None and time.monotonic() > failed_at + _GRACE_SECONDS:
            for wait in waits:
                if not wait.kind:
                    wait.stop(_STOPPED)
    return waits


def _listen(wait: Wait, on_cpu: bool, seconds: float) -> None:
    while message := wait.process.receive(seconds):
        now, seconds = time.monotonic(), 0
        if not wait.compiling:
            wait.longest_silence = max(wait.longest_silence, now - wait.heard_at)
        wait.heard_at = now
        if message[0] != "beat":
            wait.kind, wait.answer = message
            return
        wait.cap_bytes, wait.compiling = message[1]
    if (code := wait.process.exit_code()) is not None:
        wait.stop(classify_death(code, wait.process.output_tail(), on_cpu))


def _overdue(wait: Wait, patience: Patience, size: int | None, started: float, extra: float) -> Failure | None:
    now = time.monotonic()
    if size is not None and patience.timeout is not None:
        message = f"Timed out: the trial was still running after timeout={patience.timeout:g} s."
        late = now - started > patience.timeout
    else:
        allowed = patience.silence_allowed(size, wait.compiling) + extra
        message = f"Timed out: the worker made no progress for {allowed:.0f} s. If it was only slow, pass timeout."
        late = now - wait.heard_at > allowed
    return Failure(Outcome.TIMEOUT, message, ambiguous=True, ruins_process=True) if late else None


def _too_large(wait: Wait, on_cpu: bool, reserve_bytes: int) -> Failure | None:
    if host.available_bytes() < reserve_bytes:
        message = f"Stopped with less than {format_bytes(reserve_bytes)} of the host's memory left."
        return Failure(Outcome.HOST_OUT_OF_MEMORY, message, ruins_process=True)
    if on_cpu and wait.cap_bytes is not None and (used := _family_bytes(wait.process)) > wait.cap_bytes:
        message = f"Stopped at {format_bytes(used)}, over the limit of {format_bytes(wait.cap_bytes)}."
        return Failure(Outcome.OUT_OF_MEMORY, message, ruins_process=True)
    return None


def _family_bytes(process: Process) -> int:
    """The worker and its DataLoader workers, which its own limit does not cover."""
    total = 0
    for index, member in enumerate(process.family()):
        with contextlib.suppress(psutil.Error):
            if index:
                total += member.memory_full_info().uss
            else:
                memory = member.memory_info()
                total += memory.rss - (memory.shared if sys.platform == "linux" else 0)  # file pages can be dropped
    return total

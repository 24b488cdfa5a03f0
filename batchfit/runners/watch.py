"""Wait for workers to answer, and stop those that hang or take too much of the host's memory."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psutil

from batchfit.core import host, interrupts
from batchfit.core.records import Outcome, Trial
from batchfit.core.requests import Failure, TrialReply, TrialRequest
from batchfit.core.units import format_bytes
from batchfit.report import messages
from batchfit.runners.process.interpreter import family_of
from batchfit.runners.process.parent import Process
from batchfit.trial.failures import classify_death

if TYPE_CHECKING:
    from batchfit.runners.launched_ranks import LaunchedRanks

_POLL_SECONDS = 0.1
# Once a rank has failed, the others get this long to report an error of their own.
_GRACE_SECONDS = 2.0
_STOPPED = Failure(Outcome.ERROR, messages.OTHER_RANK_FAILED, ruins_process=True, symptom=True)


@dataclass
class Timeouts:
    """How long a worker may stay silent. It sends a heartbeat at every phase of every step."""

    UNKNOWN_SECONDS = 900.0
    BUSY_SECONDS = 3600.0
    LEAST_SECONDS = 30.0
    FACTOR = 10

    timeout: float | None = None  # the user's limit on a whole trial
    _slowest: dict[int, float] = field(default_factory=dict)  # the longest silence in a trial that fitted, by size

    def learn(self, size: int, silence: float) -> None:
        self._slowest[size] = max(silence, self._slowest.get(size, 0.0))

    def silence_allowed(self, size: int | None, is_busy: bool) -> float:
        if is_busy:
            return self.BUSY_SECONDS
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
class PendingReply:
    """One worker's progress on one request."""

    process: Process
    heard_at: float = field(default_factory=time.monotonic)
    longest_silence: float = 0.0
    cap_bytes: int | None = None
    is_busy: bool = False  # compiling or replaying, with no heartbeat
    kind: str = ""
    answer: Any = None

    @property
    def failed(self) -> bool:
        return self.kind != "" and (
            self.kind != "done" or (isinstance(self.answer, TrialReply) and not self.answer.trial.fits)
        )

    def stop(self, failure: Failure) -> None:
        self.process.close()
        self.kind, self.answer = "failed", failure


def wait_for(
    processes: Sequence[Process],
    timeouts: Timeouts,
    size: int | None,
    on_cpu: bool,
    ranks: LaunchedRanks | None,
    extra: float = 0,
) -> list[PendingReply]:
    """Until every worker has answered or been stopped. ``size`` is None while workers start, for ``extra`` longer."""
    replies = [PendingReply(process) for process in processes]
    started, failed_at = time.monotonic(), None
    reserve_bytes = host.reserve_bytes()
    while pending := [reply for reply in replies if not reply.kind]:
        for reply in pending:
            with interrupts.allowed():
                _listen(reply, _POLL_SECONDS / len(pending))
            if not reply.kind and (code := reply.process.exit_code()) is not None:
                reply.stop(classify_death(code, reply.process.output_tail(), on_cpu))
            if not reply.kind and (
                failure := _overdue(reply, timeouts, size, started, extra)
                or too_large(reply.process.pid, reply.cap_bytes if on_cpu else None, reserve_bytes)
            ):
                reply.stop(failure)
        if failed_at is None and (any(reply.failed for reply in replies) or (ranks and ranks.alarmed())):
            failed_at = time.monotonic()
            if ranks:
                ranks.raise_alarm()
        if failed_at is not None and time.monotonic() > failed_at + _GRACE_SECONDS:
            for reply in replies:
                if not reply.kind:
                    reply.stop(_STOPPED)
    return replies


def _listen(reply: PendingReply, seconds: float) -> None:
    while message := reply.process.receive(seconds):
        now, seconds = time.monotonic(), 0
        if not reply.is_busy:
            reply.longest_silence = max(reply.longest_silence, now - reply.heard_at)
        reply.heard_at = now
        if message[0] != "beat":
            reply.kind, reply.answer = message
            return
        reply.cap_bytes, reply.is_busy = message[1]


def _overdue(reply: PendingReply, timeouts: Timeouts, size: int | None, started: float, extra: float) -> Failure | None:
    now = time.monotonic()
    if size is not None and timeouts.timeout is not None:
        message = messages.PAST_TIMEOUT.format(seconds=timeouts.timeout)
        late = now - started > timeouts.timeout
    else:
        allowed = timeouts.silence_allowed(size, reply.is_busy) + extra
        message = messages.NO_PROGRESS.format(seconds=allowed)
        late = now - reply.heard_at > allowed
    return Failure(Outcome.TIMEOUT, message, ambiguous=True, ruins_process=True) if late else None


def too_large(pid: int, cap_bytes: int | None, reserve_bytes: int) -> Failure | None:
    """``cap_bytes`` is on the host memory of the process and its children."""
    if host.available_bytes() < reserve_bytes:
        message = messages.HOST_NEARLY_FULL.format(reserve=format_bytes(reserve_bytes))
        return Failure(Outcome.HOST_OUT_OF_MEMORY, message, ruins_process=True)
    if cap_bytes is not None and (used := _family_bytes(pid)) > cap_bytes:
        message = messages.STOPPED_OVER_CAP.format(used=format_bytes(used), cap=format_bytes(cap_bytes))
        return Failure(Outcome.OUT_OF_MEMORY, message, ruins_process=True)
    return None


def _family_bytes(pid: int) -> int:
    """The worker and its DataLoader workers, which its own limit does not cover."""
    total = 0
    for index, member in enumerate(family_of(pid)):
        with contextlib.suppress(psutil.Error):
            if index:
                total += member.memory_full_info().uss
            else:
                memory = member.memory_info()
                total += memory.rss - (memory.shared if sys.platform == "linux" else 0)  # file pages can be dropped
    return total


def reply_of(pending: PendingReply, request: TrialRequest, seconds: float) -> TrialReply:
    if isinstance(pending.answer, TrialReply):
        return pending.answer
    failure: Failure = pending.answer
    # The process is gone, and its memory with it.
    trial = Trial(
        request.size,
        failure.outcome,
        pid=pending.process.pid,
        seconds=seconds,
        validation=request.validation,
        accumulation_steps=request.accumulation_steps,
        cap_bytes=pending.cap_bytes,
        ambiguous=failure.ambiguous,
        message=failure.message,
    )
    return TrialReply(trial, failure, reusable=False)

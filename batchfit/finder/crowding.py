"""Keep what other processes take from a GPU for a moment out of the answer."""

import time
from collections.abc import Callable
from typing import TypeVar

from batchfit.core import interrupts
from batchfit.core.records import Outcome
from batchfit.core.requests import Runner, SetupError, TrialReply, TrialRequest
from batchfit.core.units import MIB, format_bytes
from batchfit.report import messages
from batchfit.report.progress import Progress

Value = TypeVar("Value")
WAITS_SECONDS = (2.0, 4.0, 8.0)
# Trials load different kernels, so their budgets differ a little by themselves.
_NOISE_BYTES, _NOISE_SHARE = 256 * MIB, 0.02


def started(start: Callable[[], Value], device_name: str, progress: Progress, warnings: list[str]) -> Value:
    """Calls ``start`` again while the device has no room even for a context."""
    for seconds in (*WAITS_SECONDS * (device_name != "cpu"), None):
        try:
            value = start()
            break
        except SetupError as error:
            if seconds is None or error.failure.outcome is not Outcome.OUT_OF_MEMORY:
                raise
            _wait(seconds, progress)
    if device_name != "cpu" and seconds != WAITS_SECONDS[0]:
        warnings.append(messages.WAITED_TO_START.format(device=device_name))
    return value


def run_uncrowded(
    runner: Runner, request: TrialRequest, replies: list[TrialReply], is_last_hope: bool, progress: Progress
) -> TrialReply:
    """Runs a trial and adds it to ``replies``, from which it takes those that no longer hold."""

    def run() -> TrialReply:
        return started(lambda: runner.run(request), runner.device_name, progress, runner.warnings)

    reply = first = run()
    if runner.device_name != "cpu":  # the host's memory is never still
        usual = next((earlier.trial.budget_bytes for earlier in reversed(replies) if earlier.trial.fits), None)
        for seconds in WAITS_SECONDS:
            if not (_lost(usual, reply) or (is_last_hope and _is_crowded_out(reply))):
                break
            progress.trial_done(reply.trial)
            _wait(seconds, progress)
            reply = run()
        if kept := _lost(usual, reply):
            figures = {"taken": format_bytes(kept), "device": runner.device_name, "seconds": sum(WAITS_SECONDS)}
            runner.warnings.append(messages.CAME_AND_STAYED.format(**figures))
            cap = reply.trial.cap_bytes or 0
            replies[:] = [one for one in replies if not one.trial.fits or (one.trial.peak_bytes or 0) <= cap]
        else:
            # One that failed early has loaded fewer kernels, so it tells nothing of those before it.
            now = reply.trial.budget_bytes if reply.trial.fits else None
            if taken := max(_lost(usual, first), *(_lost(now, one) for one in (first, *replies))):
                figures = {"taken": format_bytes(taken), "device": runner.device_name}
                runner.warnings.append(messages.CAME_AND_WENT.format(**figures))
            replies[:] = [one for one in replies if not _lost(now, one)]
    replies.append(reply)
    return reply


def _lost(usual_bytes: int | None, reply: TrialReply) -> int:
    """How much less than usual the trial had, if that is more than noise."""
    if usual_bytes is None or reply.trial.budget_bytes is None:
        return 0
    lost = usual_bytes - reply.trial.budget_bytes
    return lost if lost > max(_NOISE_BYTES, _NOISE_SHARE * usual_bytes) else 0


def _is_crowded_out(reply: TrialReply) -> bool:
    """A program that cannot make a context has no budget."""
    return reply.trial.outcome is Outcome.OUT_OF_MEMORY and bool(reply.others_bytes or reply.trial.budget_bytes is None)


def _wait(seconds: float, progress: Progress) -> None:
    progress.say(messages.WAITING.format(seconds=seconds), "dim")
    with interrupts.allowed():
        time.sleep(seconds)

"""Keep what other processes take from a GPU for a moment out of the answer."""

import time
from collections.abc import Callable
from typing import TypeVar

from batchfit.core import interrupts
from batchfit.core.log import logger
from batchfit.core.records import Outcome
from batchfit.core.requests import SetupError, TrialReply, TrialRequest
from batchfit.core.units import MIB, format_bytes
from batchfit.devices.kinds import kind_of
from batchfit.finder.state import Search
from batchfit.report.progress import Progress

Value = TypeVar("Value")
WAITS_SECONDS = (2.0, 4.0, 8.0)  # about the life of a script that only looks at the card
# Trials load different kernels, so their budgets differ a little by themselves.
_NOISE_BYTES, _NOISE_SHARE = 256 * MIB, 0.02


def wait_for_room(start: Callable[[], Value], device_name: str, progress: Progress, warnings: list[str]) -> Value:
    """Calls ``start`` again while the device has no room even for a context."""
    waits = list(WAITS_SECONDS) if kind_of(device_name).has_steady_budget else []
    has_waited = False
    while True:
        try:
            value = start()
            break
        except SetupError as error:
            if not waits or error.failure.outcome is not Outcome.OUT_OF_MEMORY:
                raise
            _wait(waits.pop(0), progress)
            has_waited = True
    if has_waited:
        warnings.append(
            f"Memory on {device_name} was too short to start a trial, until another process gave some back."
        )
    return value


def run_when_there_is_room(search: Search, request: TrialRequest) -> TrialReply:
    runner = search.runner
    return wait_for_room(lambda: runner.run(request), runner.device_name, search.progress, runner.warnings)


def run_uncrowded(search: Search, request: TrialRequest, is_last_hope: bool) -> TrialReply:
    """Runs a trial and adds it to the search's replies, from which it takes those that no longer hold."""
    reply = first = run_when_there_is_room(search, request)
    if kind_of(search.runner.device_name).has_steady_budget:
        usual = next((trial.budget_bytes for trial in reversed(search.trials) if trial.fits), None)
        for seconds in WAITS_SECONDS:
            if not (_lost(usual, reply) or (is_last_hope and _is_crowded_out(reply))):
                break
            search.progress.trial_done(reply.trial)
            logger.info("size %d runs again, since another process has taken some of the device", request.size)
            _wait(seconds, search.progress)
            reply = run_when_there_is_room(search, request)
        if kept := _lost(usual, reply):
            _allow_for_lasting_loss(search, reply, kept)
        else:
            _forget_crowded_trials(search, reply, first, usual)
    search.replies.append(reply)
    return reply


def _allow_for_lasting_loss(search: Search, latest: TrialReply, lost_bytes: int) -> None:
    search.runner.warnings.append(
        f"Another process took {format_bytes(lost_bytes)} of {search.runner.device_name} during the search, and still "
        f"held it after {sum(WAITS_SECONDS):g} s. The size allows for that; search again once it has gone."
    )
    cap = latest.trial.cap_bytes or 0
    search.replies = [one for one in search.replies if not one.trial.fits or (one.trial.peak_bytes or 0) <= cap]


def _forget_crowded_trials(search: Search, latest: TrialReply, first: TrialReply, usual_bytes: int | None) -> None:
    # One that failed early has loaded fewer kernels, so it tells nothing of those before it.
    now = latest.trial.budget_bytes if latest.trial.fits else None
    if taken := max(_lost(usual_bytes, first), *(_lost(now, one) for one in (first, *search.replies))):
        search.runner.warnings.append(
            f"Another process held {format_bytes(taken)} of {search.runner.device_name} for a while. The trials that "
            "it overlapped were run again. If it comes back during the real run, the size may not survive."
        )
    search.replies = [one for one in search.replies if not _lost(now, one)]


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
    progress.say(f"another process is using the device's memory; trying again in {seconds:g} s", "dim")
    with interrupts.allowed():
        time.sleep(seconds)

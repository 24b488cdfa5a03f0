"""The stretches of a timing: one step, a warm-up in ever longer stretches, and then those that count."""

from collections.abc import Callable
from typing import NamedTuple

from batchfit.recording.stretches import LEAST_STRETCHES, Purpose, Stretches

MOST_STEPS = 10_000  # for a step that takes no measurable time
_LEAST_SECONDS = 0.25  # of a stretch, so that the wait for the device at its end is a small part of it
_MOST_STRETCH_STEPS = 1024  # which keeps the whole timing within MOST_STEPS
_STRETCHES = 5  # for a standard error
_SLOW_SECONDS = 1.5  # longer stretches are steadier, so the least number will do
_MOST_WARM_UP_SECONDS = 10.0  # for using up the batches that the loader made ahead


class NextStretch(NamedTuple):
    purpose: Purpose
    steps: int


def next_stretch(so_far: Stretches, runs_ahead: bool, any_rank: Callable[[bool], bool] = bool) -> NextStretch | None:
    """``runs_ahead``: the host does not wait for the device. Ranks vote, since they must stop after the same step."""
    if not so_far.laps:
        return NextStretch("first step", 1)  # which builds the optimizer's state and starts the loader
    last = so_far.laps[-1]
    if last.purpose == "first step":
        # Workers deliver in turn, so a stretch waits for each equally often.
        return NextStretch("warm-up", _largest_of_ranks(so_far.loader_workers, any_rank))
    if last.purpose == "device alone":
        return None
    if last.has_compiled:
        return NextStretch(last.purpose, last.steps)
    warm_up = so_far.kept_for("warm-up")
    if last.purpose == "warm-up":
        if any_rank(last.stretch.seconds < _LEAST_SECONDS) and 2 * last.steps <= _MOST_STRETCH_STEPS:
            return NextStretch("warm-up", 2 * last.steps)
        has_time = sum(lap.stretch.seconds for lap in warm_up) < _MOST_WARM_UP_SECONDS
        if any_rank(has_time and sum(lap.steps for lap in warm_up) < so_far.queued_batches):
            return NextStretch("warm-up", last.steps)
    wanted = LEAST_STRETCHES if any_rank(warm_up[-1].stretch.seconds > _SLOW_SECONDS) else _STRETCHES
    if len(so_far.kept_for("measured")) < wanted:
        return NextStretch("measured", last.steps)
    return NextStretch("device alone", last.steps) if runs_ahead else None


def _largest_of_ranks(count: int, any_rank: Callable[[bool], bool]) -> int:
    agreed = 1
    while any_rank(agreed < count):
        agreed += 1
    return agreed

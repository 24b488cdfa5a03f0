"""When a fast-forwarded trial stops, short of the run's end."""

import math

from batchfit.core.settings import MIN_STEPS
from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording.recording import Recording

# With no time_budget given, a validation may take this share of the real run, up to that many seconds. So may any
# trial for what a validated answer needs, however slow the machine is.
_SHARE_OF_RUN, MOST_SECONDS = 0.05, 300.0
_KNOWS_ITS_SPEED = 0.3  # of its time; until then, the turns that were timed may still be warming up
_OVERTIME = 2  # times its limit, for a trial that has yet to prove its steps, or to get where the scout did
_MOST_WORK_BETWEEN_LOOPS = 100  # more is a loop that cannot be shortened
_MOST_WORK_FOR_A_PROOF = 100  # with no time left; a run that keeps calling for new proofs is then stopped
_WORK_IN_A_STEP = 3  # forward, backward and the optimizer


def extended_limit(recording: Recording, time: TimeSpent) -> float:
    if time.is_before(_KNOWS_ITS_SPEED):
        return time.limit
    return max(time.limit, min(MOST_SECONDS, _SHARE_OF_RUN * _real_seconds(recording)))


def reason_to_stop(recording: Recording, time: TimeSpent) -> str:
    request = recording.request
    earlier = recording.earlier
    novelty = recording.course.novelty
    awaited = novelty.awaited
    has_proved = _has_proved(recording)
    is_in_new_work = _is_in_new_work(recording)
    is_behind = not has_proved or is_in_new_work or any(mark.where for mark in awaited.values())
    has_time = time.has_overtime() if _is_bound_for_end(recording) else time.is_before(_OVERTIME if is_behind else 1)
    if not has_time and (has_proved or recording.work > _MOST_WORK_FOR_A_PROOF):
        return f"its {time.limit:.0f} s are spent"
    if request.scouts or request.validation or earlier.reached_end or earlier.piles:
        return ""
    needs_trace = recording.allocations.is_open and recording.allocations.is_opening
    if has_proved and not (awaited or needs_trace or is_in_new_work):
        return "a probe only measures, and it has met all that the scout did"
    return ""


def _is_in_new_work(recording: Recording) -> bool:
    """Where no loop is followed, nothing calls for a proof, and the optimizer's steps show when the work is over."""
    novelty = recording.course.novelty
    if recording.course.working_loops:
        return novelty.count != novelty.proved_count
    latest = max((mark.steps for mark in novelty.marks.values()), default=0)
    return 0 < recording.optimizer_steps < latest + MIN_STEPS


def _is_bound_for_end(recording: Recording) -> bool:
    """Whether each loop that it is in can be shortened, to an end that is known. Between loops, one has ended."""
    passes = [run for run in recording.course.open_passes() if run.loop.works and not run.loop.driver]
    if any(run.loop.name in recording.earlier.never_cut for run in passes):
        return False
    ends = [turns for run in passes for turns in run.loop.turns_until_ends()]
    if passes and not all(run.length for run in passes) and not any(map(math.isfinite, ends)):
        return False
    # A loop that was not seen may go round these for ever.
    is_enclosed = any(run.loop.inner for run in passes) or bool(ends) or all(run.number == 0 for run in passes)
    latest = max((loop.current.work for loop in recording.course.working_loops if loop.current), default=-math.inf)
    return is_enclosed and recording.work - latest < _MOST_WORK_BETWEEN_LOOPS


def _has_proved(recording: Recording) -> bool:
    loops = recording.course.loops.values()
    is_proving = any(loop.is_proving and loop.open_pass and not loop.inner for loop in loops)
    return recording.work > _WORK_IN_A_STEP * MIN_STEPS and not is_proving


def _real_seconds(recording: Recording) -> float:
    """A low estimate of the real run's time."""
    return sum(
        min(loop.full_seconds) * (loop.current.length or 0) * recording.earlier.passes.get(loop.name, 1)
        for loop in recording.course.loops.values()
        if loop.full_seconds and loop.current and not loop.inner and not loop.driver
    )

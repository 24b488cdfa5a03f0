"""When a fast-forwarded trial stops, short of the run's end."""

from batchfit.core.settings import MIN_STEPS
from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording.recording import Recording

# With no time_budget given, a validation may take this share of the real run, up to that many seconds.
_SHARE_OF_RUN, _MOST_SECONDS = 0.05, 300.0
_KNOWS_ITS_SPEED = 0.3  # of its time; until then, the turns that were timed may still be warming up
_OVERTIME = 2  # times its limit, for a trial that has yet to prove its steps, or to get where the scout did
_WORK_IN_A_STEP = 3  # forward, backward and the optimizer


def extended_limit(recording: Recording, time: TimeSpent) -> float:
    if time.is_before(_KNOWS_ITS_SPEED):
        return time.limit
    return max(time.limit, min(_MOST_SECONDS, _SHARE_OF_RUN * _real_seconds(recording)))


def reason_to_stop(recording: Recording, time: TimeSpent) -> str:
    request = recording.request
    earlier = recording.earlier
    awaited = recording.course.novelty.awaited
    has_proved = _has_proved(recording)
    is_behind = not has_proved or any(mark.where for mark in awaited.values())
    if not time.is_before(_OVERTIME if is_behind else 1):
        return f"its {time.limit:.0f} s are spent"
    if request.scouts or request.validation or earlier.reached_end or earlier.piles:
        return ""
    needs_trace = recording.allocations.is_open and recording.allocations.is_opening
    if has_proved and not awaited and not needs_trace:
        return "a probe only measures, and it has met all that the scout did"
    return ""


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

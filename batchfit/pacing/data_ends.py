"""End a loader's pass where the real run does, though the loop that takes from it with ``next`` has jumped.

Only then does the program show what it goes on with: the same data again, or another shard.
"""

from collections.abc import Iterator

from batchfit.pacing.stops import Stop
from batchfit.recording.loops import Pass
from batchfit.recording.recording import Recording

_TURNS_TO_KNOW_DATA = 4  # until a new source is known to go in step with the loop, and has been read
_ENDS = "the data that it takes from ends there"


def stops_of(recording: Recording, run: Pass) -> Iterator[Stop]:
    """For the loop that takes from them."""
    if run.data_ended_at is not None and run.index - run.data_ended_at < _TURNS_TO_KNOW_DATA:
        yield Stop(0, _ENDS)
    for other in recording.course.open_passes():
        is_in_use = other.work >= run.work
        if is_in_use and _may_lead_on(recording, other) and (taken := run.takes_from(other)):
            yield Stop(max(0, int(other.real_turns_left) // taken), _ENDS)


def is_due(recording: Recording, run: Pass) -> bool:
    """Whether the loader's next batch is to be its last."""
    return run.passed_over > 0 and run.real_turns_left <= 1 and _may_lead_on(recording, run)


def _may_lead_on(recording: Recording, run: Pass) -> bool:
    loop = run.loop
    earlier = recording.earlier
    if not (loop.trains and run.length) or loop.repeats_data:
        return False
    # A program that keeps its batches, as ``itertools.cycle`` does, would go on with the few that it has had.
    if loop.keeps_batches or loop.name in earlier.never_lightened | earlier.never_cut:
        return False
    return recording.request.scouts or recording.request.validation or bool(recording.course.novelty.awaited)

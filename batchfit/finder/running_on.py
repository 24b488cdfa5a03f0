"""Where a run that changes cannot be followed: take its trials through more steps, and say the rest as unseen."""

from collections.abc import Callable
from dataclasses import replace

from batchfit.core.errors import DoesNotFitError, WorkloadError
from batchfit.core.records import Limit
from batchfit.finder.loop import run_trials
from batchfit.finder.room import with_room
from batchfit.finder.state import Search
from batchfit.report import following as prose
from batchfit.report.result import Result


def run_on(search: Search, short: Result, steps: int, describe_gap: Callable[[int], str]) -> Result:
    """``short`` is the search's result. More steps can only lower its size. The gap is told by the steps seen."""
    final = search.latest_fit(short.batch_size)
    # A pile would only run out at some step, which says nothing of a run that may let go of it before.
    if steps <= final.trial.steps or final.growth_warning:
        return with_room(search, short, [describe_gap(final.trial.steps)])
    search.progress.say(prose.RUNNING_ON.format(steps=steps))
    space = search.space.up_to(short.batch_size, Limit.MEMORY)
    longer = search.branch(replace(space, settings=replace(space.settings, steps=steps), stored_size=short.batch_size))
    try:
        late = run_trials(longer)
    except DoesNotFitError as error:
        error.trials = [*short.trials, *error.trials]
        raise
    except WorkloadError:  # as from a schedule that is over
        return with_room(search, short, [describe_gap(final.trial.steps)])
    trials = [*short.trials, *late.trials]
    if late.batch_size < short.batch_size:
        return with_room(longer, replace(late, trials=trials, throughput=short.throughput), [describe_gap(steps)])
    warnings = list(dict.fromkeys([*short.warnings, *late.warnings]))
    return with_room(search, replace(short, trials=trials, warnings=warnings), [describe_gap(steps)])

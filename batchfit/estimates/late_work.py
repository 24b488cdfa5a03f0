"""Trace more steps of a run that may change as it goes. An estimate cannot follow it to its end, as a search does."""

from dataclasses import replace

from batchfit.core.errors import DoesNotFitError, WorkloadError
from batchfit.core.records import Limit
from batchfit.estimates.bounding import TracedReply
from batchfit.finder.following import code_of, reason_to_follow
from batchfit.finder.loop import run_trials
from batchfit.finder.state import Search
from batchfit.report import estimates as prose
from batchfit.report.result import Result
from batchfit.trial.workload import Workload

# Work is counted rather than timed, so that a busy machine gets the same answer.
_MOST_OPERATORS = 60_000  # in a trial


def trace_late_work(search: Search, workload: Workload, short: Result) -> Result:
    """``short`` is the result of the short trials. More steps can only lower its size."""
    space = search.space
    final = search.latest_fit(short.batch_size)
    code = code_of(workload)
    if final.growth_warning or not (reason := reason_to_follow(workload, final, code)):
        return short
    assert isinstance(final, TracedReply)
    result = short
    steps = final.trial.steps
    affordable = min(code.steps_to_see(), _MOST_OPERATORS // (1 + final.operator_count // steps))
    if affordable > steps:
        search.progress.say(prose.TRACING_ON.format(steps=affordable, reason=reason))
        longer = replace(
            space.below(short.batch_size, Limit.MEMORY), settings=replace(space.settings, steps=affordable)
        )
        try:
            late = run_trials(search.branch(replace(longer, stored_size=short.batch_size)))
        except DoesNotFitError as error:
            error.trials = [*short.trials, *error.trials]
            raise
        except WorkloadError:  # as from a schedule that is over; the warning says how far the trace went
            pass
        else:
            result = late if late.batch_size < short.batch_size else short
            steps = affordable
            warnings = list(dict.fromkeys([*result.warnings, *late.warnings]))
            result = replace(result, trials=[*short.trials, *late.trials], warnings=warnings)
    return replace(result, warnings=[*result.warnings, prose.MAY_CHANGE.format(reason=reason, steps=steps)])

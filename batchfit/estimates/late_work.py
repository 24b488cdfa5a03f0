"""Trace more steps of a run that may change as it goes. An estimate cannot follow it to its end, as a search does."""

from __future__ import annotations

from dataclasses import replace

from batchfit.core.errors import DoesNotFitError, WorkloadError
from batchfit.core.records import Limit
from batchfit.core.requests import DataFacts, TrialReply
from batchfit.estimates.runner import TracingRunner
from batchfit.finder.following import code_of, reason_to_follow, reply_behind
from batchfit.finder.loop import run_trials
from batchfit.report import estimates as prose
from batchfit.report.progress import Progress
from batchfit.report.result import Result
from batchfit.search.space import Space
from batchfit.trial.workload import Workload

# Work is counted rather than timed, so that a busy machine gets the same answer.
_MOST_OPERATORS = 60_000  # in a trial


def with_late_work(
    short: Result,
    workload: Workload,
    runner: TracingRunner,
    facts: DataFacts,
    space: Space,
    replies: list[TrialReply],
    progress: Progress,
) -> Result:
    """``short`` is the result of the short trials. More steps can only lower its size."""
    final, code = reply_behind(short, replies), code_of(workload)
    if final.growth_warning or not (reason := reason_to_follow(workload, final, code)):
        return short
    result, steps = short, final.trial.steps
    affordable = min(
        code.steps_to_see(), _MOST_OPERATORS // (runner.operators_in_batch * final.trial.accumulation_steps)
    )
    if affordable > steps:
        progress.say(prose.TRACING_ON.format(steps=affordable, reason=reason))
        longer = replace(
            space.below(short.batch_size, Limit.MEMORY), settings=replace(space.settings, steps=affordable)
        )
        try:
            late = run_trials(runner, facts, replace(longer, stored_size=short.batch_size), [], progress)
        except DoesNotFitError as error:
            error.trials = [*short.trials, *error.trials]
            raise
        except WorkloadError:  # as from a schedule that is over; the warning says how far the trace went
            pass
        else:
            result, steps = late if late.batch_size < short.batch_size else short, affordable
            warnings = list(dict.fromkeys([*result.warnings, *late.warnings]))
            result = replace(result, trials=[*short.trials, *late.trials], warnings=warnings)
    return replace(result, warnings=[*result.warnings, prose.MAY_CHANGE.format(reason=reason, steps=steps)])

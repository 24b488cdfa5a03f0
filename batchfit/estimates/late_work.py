"""Trace more steps of a run that may change as it goes. An estimate cannot follow it to its end, as a search does."""

from batchfit.estimates.bounding import TracedReply
from batchfit.finder.following import code_of, reason_to_follow
from batchfit.finder.running_on import run_on
from batchfit.finder.state import Search
from batchfit.report import estimates as prose
from batchfit.report.result import Result
from batchfit.trial.workload import Workload

# Work is counted rather than timed, so that a busy machine gets the same answer.
_MOST_OPERATORS = 60_000  # in a trial


def trace_late_work(search: Search, workload: Workload, short: Result) -> Result:
    """``short`` is the result of the short trials. More steps can only lower its size."""
    final = search.latest_fit(short.batch_size)
    code = code_of(workload)
    if not (reason := reason_to_follow(workload, final, code)):
        return short
    assert isinstance(final, TracedReply)
    affordable = min(code.steps_to_see(), _MOST_OPERATORS // (1 + final.operator_count // final.trial.steps))
    return run_on(search, short, affordable, lambda steps: prose.MAY_CHANGE.format(reason=reason, steps=steps))

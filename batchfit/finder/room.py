"""Take note of what a finished search did not see: its result is then not validated, and its size keeps more room."""

from collections.abc import Sequence
from dataclasses import replace

from batchfit.finder.loop import run_trials
from batchfit.finder.state import Search
from batchfit.report.result import Result
from batchfit.search.headroom import stretch_of, with_headroom
from batchfit.search.space import Attempt


def with_room(search: Search, result: Result, unseen: Sequence[str] = ()) -> Result:
    """``result`` is that search's, which goes on with a smaller size if this one leaves too little."""
    search.facts = replace(search.facts, unseen=tuple(dict.fromkeys([*unseen, *search.facts.unseen])))
    search.space = replace(search.space, stored_size=None).below(result.batch_size, result.limited_by)
    roomy = with_headroom(search.space, search.trials, stretch_of(search.replies, search.facts))
    if (size := roomy.usable(roomy.ceiling)) and size < result.batch_size:
        count = len(search.replies)
        lowered = run_trials(search, Attempt.validating(size, "it leaves room for what was not seen"))
        return replace(lowered, trials=[*result.trials, *search.trials[count:]], throughput=result.throughput)
    return replace(
        result,
        validated=result.validated and not unseen,
        warnings=list(dict.fromkeys([*unseen, *result.warnings])),
        unseen=list(dict.fromkeys([*unseen, *result.unseen])),
    )

"""Keep room for what no trial can run: the extreme of a random cost, and whatever was not seen."""

from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.records import Limit, Outcome, Trial
from batchfit.core.requests import DataFacts, TrialReply
from batchfit.search.bracket import Bracket
from batchfit.search.estimate import Estimate
from batchfit.search.predictive import EXPECTED_FILL, FIRST_STEP_DOWN
from batchfit.search.space import Space

_UNSEEN_STRETCH = 1.15  # nothing says how much unseen work takes; this is three margins, and costs little speed
_TOLERANCE = 1.02  # the lines move a little with each trial, which is not worth another validation


def stretch_of(replies: Sequence[TrialReply], facts: DataFacts) -> float:
    """How many times the memory of the heaviest batch that was run must fit."""
    fits = [reply for reply in replies if reply.trial.fits]
    # Few samples vary more than many, and a larger trial may run what an earlier one only bounded.
    largest = max(range(len(fits)), key=lambda index: fits[index].trial.batch_size, default=0)
    stretch = facts.stretch * max((reply.stretch for reply in fits[largest:]), default=1.0)
    return stretch * _UNSEEN_STRETCH if facts.unseen or any(reply.unseen for reply in fits) else stretch


def with_headroom(space: Space, trials: Sequence[Trial], stretch: float) -> Space:
    """A batch that takes ``stretch`` times the memory is like one of that many times the size."""
    capacity = _capacity(trials) if stretch > 1 else None
    if capacity is None or capacity / stretch >= space.ceiling:
        return space
    limit = max(space.floor, int(capacity / stretch))
    passed = [trial.batch_size for trial in trials if trial.validation and trial.fits]
    limit = max([limit, *(size for size in passed if size <= _TOLERANCE * capacity / stretch)])
    if space.settings.mode == "power" and space.settings.target_batch_size is None:
        limit = max((trial.batch_size for trial in trials if trial.fits and trial.batch_size <= limit), default=limit)
    keeps_stored = space.stored_size and space.stored_size <= limit
    return replace(space.below(limit, Limit.MEMORY), stored_size=space.stored_size if keeps_stored else None)


def _capacity(trials: Sequence[Trial]) -> float | None:
    """The largest size that would pass as the trials ran it."""
    bracket = Bracket.of(trials)
    fit = bracket.fit
    if fit is None or not fit.cap_bytes or not fit.tensor_peak_bytes:
        return None
    if estimate := Estimate.of(trials):
        capacity = estimate.size_for(EXPECTED_FILL * fit.cap_bytes)
    elif any(trial.validation for trial in trials):
        capacity = fit.batch_size * EXPECTED_FILL * fit.cap_bytes / fit.tensor_peak_bytes  # as if all were the batch's
    else:
        return None
    if bracket.failure and bracket.failure.outcome is Outcome.OUT_OF_MEMORY:
        capacity = min(capacity, (1 - FIRST_STEP_DOWN) * bracket.failure.batch_size)
    return max(capacity, fit.batch_size)

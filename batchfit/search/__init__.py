"""Which size to try next, and what the trials add up to. Pure functions of the history."""

from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.records import Limit, Outcome, Trial
from batchfit.search.bracket import Bracket, best_validation, narrowed
from batchfit.search.confirm import confirm
from batchfit.search.predictive import predict
from batchfit.search.scalers import binsearch, power
from batchfit.search.space import Attempt, Space

_SCALERS = {"power": power, "binsearch": binsearch}
_LIMITS = {
    Outcome.OUT_OF_MEMORY: Limit.MEMORY,
    Outcome.HOST_OUT_OF_MEMORY: Limit.HOST_MEMORY,
    Outcome.KERNEL_LIMIT: Limit.KERNEL,
    Outcome.TIMEOUT: Limit.TIMEOUT,
    Outcome.ERROR: Limit.ERROR,
}


def next_attempt(trials: Sequence[Trial], space: Space) -> Attempt | None:
    space = narrowed(space, trials)
    if space.stored_size and (stored := space.usable(space.stored_size)):
        if not trials or trials[0].fits:
            return None if trials else Attempt.validating(stored, "this size is known from before")
        trials = trials[1:]
        space = space.below(max(space.floor, stored - 1), Limit.MEMORY)
    if space.floor > space.ceiling:
        return None
    if space.settings.mode == "auto":
        attempt = predict(trials, space)
        if attempt is None and space.needs_slope and len(trials) == 1 and trials[0].batch_size > space.first:
            return Attempt(space.clip(space.first), "a second size shows what each sample costs", with_margin=True)
        return attempt
    if not any(trial.validation for trial in trials):
        size = _SCALERS[space.settings.mode](trials, space)
        if size is not None and not _out_of_trials(trials, space):
            return Attempt(size, f"it is the next in {space.settings.mode}'s order")
    size = confirm(trials, space)
    if any(trial.validation for trial in trials):
        reason = "a validation has failed, and this is the largest size that may still pass"
    else:
        reason = "it is the largest size that fitted, less the margin"
    return Attempt.validating(size, reason) if size else None


def limited_by(trials: Sequence[Trial], space: Space) -> Limit:
    """What kept the validated size from being larger."""
    space = narrowed(space, trials)
    bracket = Bracket.of(trials)
    validated = best_validation(trials)
    if space.stored_size and trials[0].fits:
        return space.ceiling_reason if trials[0].batch_size == space.ceiling else Limit.MAX_SIZE
    if _cut_short(trials, space):
        return Limit.MAX_TRIALS
    if bracket.failure and bracket.failure.batch_size <= space.ceiling:
        return _LIMITS[bracket.failure.outcome]
    space = replace(space, is_wasteful=None)  # what the heap rules out is lack of memory
    top = space.usable(space.most_to_recommend(space.ceiling))
    return space.ceiling_reason if validated and validated.batch_size >= (top or 0) else Limit.MEMORY


def _out_of_trials(trials: Sequence[Trial], space: Space) -> bool:
    """One trial is kept for validation. A search that has no fit yet goes on regardless."""
    fits = sum(trial.fits for trial in trials)
    spent = len(trials) >= space.settings.trial_limit - 1 or (space.max_fits is not None and fits >= space.max_fits)
    return spent and Bracket.of(trials).fit is not None


def _cut_short(trials: Sequence[Trial], space: Space) -> bool:
    if space.settings.mode != "auto":
        return _SCALERS[space.settings.mode]([trial for trial in trials if not trial.validation], space) is not None
    unlimited = replace(space, settings=replace(space.settings, max_trials=None))
    return len(trials) >= space.settings.trial_limit and predict(trials, unlimited) is not None

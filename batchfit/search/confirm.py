"""After a scaler: choose the size to validate, and step down while validation fails."""

from collections.abc import Sequence

from batchfit.core.records import Outcome, Trial
from batchfit.search.bracket import Bracket, bounds_from_above
from batchfit.search.estimate import Estimate
from batchfit.search.space import Space

# The first step down, as a share of the size. It doubles with each failure, up to a half.
FIRST_STEP_DOWN = 0.02
# A step down of more than this share is worth one more validation halfway back.
WORTH_REFINING = 0.06


def confirm(trials: Sequence[Trial], space: Space) -> int | None:
    searched = Bracket.of([trial for trial in trials if not trial.validation])
    if searched.fit is None:
        return None
    validations = [trial for trial in trials if trial.validation]
    passed = max((trial.batch_size for trial in validations if trial.fits), default=None)
    failed = [trial.batch_size for trial in validations if bounds_from_above(trial)]
    if passed is not None:
        is_guess = failed and space.settings.mode != "power" and not validations[-2].forecast_size
        may_go_on = is_guess and len(trials) < space.settings.trial_limit
        return _halfway_back(passed, min(failed), space) if may_go_on else None
    if not failed:
        return _first_candidate(searched.fit, searched.failure, Estimate.of(trials), space)
    if space.settings.mode != "power" and (forecast := space.usable(validations[-1].forecast_size or 0)):
        return forecast
    share = 0.5 if space.settings.mode == "power" else FIRST_STEP_DOWN * 2 ** (len(failed) - 1)
    return step_down(min(failed), share, space)


def step_down(failed: int, share: float, space: Space) -> int | None:
    """A usable size below ``failed``, or None if there is none."""
    below = failed - space.multiple
    return space.usable(min(below, max(space.floor, failed * (1 - min(share, 0.5))))) or space.usable(below)


def _first_candidate(fit: Trial, failure: Trial | None, estimate: Estimate | None, space: Space) -> int | None:
    most = limit = float(space.most_to_recommend(fit.batch_size))
    if estimate and fit.budget_bytes and space.settings.mode != "power":
        full_bytes = float(fit.budget_bytes)
        # The allocator wastes some memory; the size that failed shows how much it can really hold.
        # A failure far below the budget, though, is one jump in memory, and says nothing of the sizes under it.
        is_memory = failure is not None and failure.outcome is Outcome.OUT_OF_MEMORY
        if failure and is_memory and 0.5 * full_bytes < (needed := estimate.bytes_at(failure.batch_size)):
            # The real run also has the room that the worker's context took, which is thus margin already.
            full_bytes = min(full_bytes, needed - 1 + fit.extra_context_bytes)
            in_real_run = max(fit.batch_size, int(min(estimate.size_for(full_bytes), space.ceiling)))
            most = min(
                fit.batch_size, space.most_to_recommend(in_real_run if fit.extra_context_bytes else fit.batch_size)
            )
        limit = min(most, estimate.size_for(full_bytes - space.settings.margin * fit.budget_bytes))
    # An estimate far below a size that ran says more about the estimate than about the size.
    limit = max(limit, min(most, fit.batch_size * 0.5 * (1 - space.settings.margin)), space.floor)
    return space.usable(limit) or space.usable(fit.batch_size)


def _halfway_back(passed: int, failed: int, space: Space) -> int | None:
    middle = space.usable((passed + failed) / 2)
    return middle if middle and middle > passed and failed > passed * (1 + WORTH_REFINING) else None

"""``auto``: predict the size from small probes, and let validation confirm it.

Every trial runs under the margin, so that probes and validations share one bracket.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.records import Limit, Outcome, Phase, Trial
from batchfit.search.bracket import Bracket, best_validation, bounds_from_above
from batchfit.search.confirm import step_down
from batchfit.search.estimate import Estimate
from batchfit.search.scalers import power
from batchfit.search.space import Attempt, Space

EXPECTED_FILL = 0.95  # the share of its cap that a caching allocator can usually fill with tensors
EXPECTED_FILL_UNCACHED = 0.98  # of the room that the libraries, the data and the weights leave
LEAST_SEEN_UNCACHED = 1 << 16  # bytes; less than this may lie in a gap of the heap, and add nothing to the process
FIRST_STEP_DOWN = 0.04  # of the size; doubles with each miss
CLOSE_ENOUGH = 0.06  # stop when no more than this share could be gained
MAX_PREDICTIONS = 4  # after that many misses the estimate is plainly wrong, and bisection takes over
MAX_FORECASTS = 2  # validations that may fail before the steps down stop following the replays
MOST_TRIALS_TO_REFINE = 8  # once a size has passed; each further validation of such a run is slow, and gains little
_WIDEST_GAP_LEFT = 0.35  # between that size and one that failed
_FULL = 0.7  # of the cap; a failure with less in use has a sharp limit, which bisection finds
_LARGE_PILE = 0.1  # of the cap
_REACH_OF_BUDGET = 0.25  # of the usual one, since a long sample alone can have set the peak so far
WORTH_CLOSING_IN = 0.1  # of the size; on average half of it is there to be gained
GRID_LIMIT = 65535  # CUDA's grid size in y and z, the usual kernel limit on a batch


def predict(trials: Sequence[Trial], space: Space) -> Attempt | None:
    bracket = Bracket.of(trials)
    validated = best_validation(trials)
    last_trial = len(trials) >= space.settings.trial_limit - 1
    if bracket.fit is None:
        return None if validated else _first_fit(trials, bracket, space, last_trial)
    if validated and len(trials) >= space.settings.trial_limit:
        return None
    if validated and bracket.failure and _is_refined(trials, validated, bracket.failure, space):
        return None
    if not last_trial and (attempt := _larger(trials, bracket.fit, bracket.failure, space)):
        return attempt
    return _up_to_fit(trials, bracket, validated, space)


def _up_to_fit(trials: Sequence[Trial], bracket: Bracket, validated: Trial | None, space: Space) -> Attempt | None:
    """The largest fit is validated, unless it was a probe and replays expect less of a validation."""
    assert bracket.fit is not None
    size = space.usable(bracket.fit.batch_size)
    passed = validated.batch_size if validated else 0
    if not size or size <= passed:
        return None
    if validated and bracket.failure and (bracket.failure.forecast_size or size) < size:
        return None
    forecast = space.usable(_latest_forecast(trials) or size) or size
    if forecast >= size or len(trials) >= space.settings.trial_limit - 1:
        return Attempt.validating(size, "it has fitted, and no larger size is worth a trial")
    if forecast <= (1 + CLOSE_ENOUGH / 2) * passed:
        return None
    attempt = Attempt.validating(forecast, f"replays expect it to pass, and not {size}, which fitted as a probe")
    return replace(attempt, forecast_up_to=size)


def _is_refined(trials: Sequence[Trial], validated: Trial, failure: Trial, space: Space) -> bool:
    """Where validations keep filling the memory, whether to settle for one that has passed."""
    if len(trials) < MOST_TRIALS_TO_REFINE or space.settings.max_trials:
        return False
    was_full = (failure.peak_bytes or 0) > _FULL * (failure.cap_bytes or math.inf)
    return failure.validation and was_full and failure.batch_size <= (1 + _WIDEST_GAP_LEFT) * validated.batch_size


def _probe(size: int, reason: str) -> Attempt:
    return Attempt(size, reason, with_margin=True)


def _first_fit(trials: Sequence[Trial], bracket: Bracket, space: Space, last_trial: bool) -> Attempt | None:
    if not trials and space.ceiling_reason is Limit.TARGET:
        return Attempt.validating(space.ceiling, "the whole target may fit at once")
    size = power(trials, space)
    if size is None:
        return None
    size = min(size, space.clip(space.first))
    is_final = last_trial or size == space.ceiling
    reason = "nothing has fitted yet" if trials else "a small size is safe to begin with"
    return Attempt.validating(size, reason) if is_final and space.usable(size) == size else _probe(size, reason)


def _larger(trials: Sequence[Trial], fit: Trial, failure: Trial | None, space: Space) -> Attempt | None:
    """A trial above the largest fit, unless that is close enough to the limit."""
    low = fit.batch_size
    high = min(space.ceiling, failure.batch_size - space.multiple) if failure else space.ceiling
    if (space.usable(high) or 0) <= low:
        return None
    estimate = Estimate.of(trials)
    misses = sum(map(bounds_from_above, trials))
    is_for_memory = failure and failure.outcome is Outcome.OUT_OF_MEMORY and not failure.ambiguous
    if failure and is_for_memory and failure.validation and (misses > MAX_FORECASTS or _was_surprised(trials, failure)):
        return _close_in(trials, failure, misses, space)
    if failure and (failure.outcome is not Outcome.OUT_OF_MEMORY or failure.ambiguous or misses > MAX_PREDICTIONS):
        return _bisect(low, high, failure, space)
    if fit.cap_bytes is None or not fit.phase_bytes:
        return _bisect(low, high, failure, space)
    if estimate is None:
        return _second_trial(fit, fit.cap_bytes, high, failure, space)

    by_lines = estimate.size_for(fit.cap_bytes)
    if failure and not failure.validation and by_lines > 2 * failure.batch_size and high > 4 * low:
        return _measuring(math.sqrt(low * high), high, space)  # the probe that was to be cheap has refuted the lines
    possible = min(high, by_lines)
    if possible > space.longest_reach * low * (_REACH_OF_BUDGET if space.size_may_be_budget else 1):
        # The error of a computed pile can exceed what a few samples take, and so flatten the lines.
        has_pile = max(fit.piled_bytes.values(), default=0) > _LARGE_PILE * fit.cap_bytes
        reach = space.longest_reach * low if has_pile or space.size_may_be_budget else math.inf
        return _measuring(min(reach, possible * space.probe_share), high, space)
    forecast = _forecast(trials, estimate, fit.cap_bytes, space)
    is_from_another = failure and forecast != failure.forecast_size
    if forecast and failure and is_from_another and forecast >= failure.batch_size - space.multiple:
        forecast = None  # another trial's replays see no limit up to a size that failed, so they miss what ended it
    guess: float
    if forecast and not (failure and failure.batch_size <= forecast):
        guess = possible = min(high, forecast)
        reason = "replays of the last trial's allocations expect it to pass"
    else:
        reason = f"by what each sample cost up to size {estimate.anchor.batch_size}, it about fills the memory"
        guess = estimate.size_for(_expected_bytes(fit, fit.cap_bytes, estimate))
        if failure and guess > failure.batch_size * (1 - FIRST_STEP_DOWN):
            recent = sum(bounds_from_above(trial) and trial.batch_size <= 1.3 * failure.batch_size for trial in trials)
            guess = step_down(failure.batch_size, FIRST_STEP_DOWN * 2 ** (recent - 1), space) or low
            reason = f"it is a step down from {failure.batch_size}, which failed"
        if fit.validation or guess <= low:
            reach = 0.5 if failure or _keeps_cache(fit) else 0.75  # nothing has yet spoken against the lines
            guess = max(guess if failure is None else low, low + reach * (possible - low), low + space.multiple)
            reason = (
                f"it lies between {low}, which fits, and {possible:.0f}, at which the tensors alone fill the memory"
            )
        if possible >= space.ceiling and guess >= space.ceiling * (1 - CLOSE_ENOUGH):
            guess = space.ceiling
    # Small gains are not worth another validation, except the one that reaches what the user asked for.
    worthwhile = CLOSE_ENOUGH / 2 if possible == forecast else CLOSE_ENOUGH  # a replay's answer seldom misses
    if space.is_wasteful:
        possible = space.usable(possible) or low
    reaches_goal = possible >= space.ceiling and space.ceiling_reason is not Limit.MEMORY
    if fit.validation and not reaches_goal and possible <= low * (1 + worthwhile):
        return None
    for size in (space.usable(min(guess, possible)), space.usable(possible)):
        if size and size > low:
            return replace(Attempt.validating(size, reason), forecast_up_to=high if size < high else None)
    return None


def _was_surprised(trials: Sequence[Trial], failure: Trial) -> bool:
    """Whether that validation met more than the other trials did, by the size that it forecasts."""
    forecast = failure.forecast_size
    if not forecast:
        return False
    is_below_a_fit = any(trial.fits and forecast < trial.batch_size for trial in trials)
    return is_below_a_fit or forecast * (1 + WORTH_CLOSING_IN) <= failure.batch_size


def _close_in(trials: Sequence[Trial], failure: Trial, misses: int, space: Space) -> Attempt | None:
    """Validations have met what neither lines nor probes show, so only validations can tell, in ever larger steps."""
    failed = failure.batch_size
    if passed := best_validation(trials):
        return _above_passed(passed, failure, space)
    if failure.forecast_size:  # misses that were never replayed say nothing against the replays
        misses = sum(bounds_from_above(trial) and bool(trial.forecast_size) for trial in trials)
    size = step_down(failed, FIRST_STEP_DOWN * 2 ** (misses - 1), space) or 0
    if forecast := failure.forecast_size:
        is_followed = forecast * (1 + WORTH_CLOSING_IN) <= failed  # nearer ones would creep down
        size = space.usable(forecast if is_followed else min(size, forecast)) or size
    if not size:
        return None
    attempt = Attempt.validating(size, f"it is a step down from {failed}, which failed")
    return replace(attempt, forecast_up_to=int((1 - FIRST_STEP_DOWN) * failed))


def _above_passed(passed: Trial, failure: Trial, space: Space) -> Attempt | None:
    low = passed.batch_size
    failed = failure.batch_size
    if min(failed, passed.forecast_size or failure.forecast_size or failed) <= (1 + WORTH_CLOSING_IN) * low:
        return None
    # Replays that see no limit below a size that failed miss what ended it.
    trusted_up_to = max((1 - WORTH_CLOSING_IN) * failed, failure.forecast_size or 0)
    if passed.forecast_size and passed.forecast_size <= trusted_up_to:
        size = space.usable(passed.forecast_size)
        reason = f"replays of {low}, which passed, expect it to pass too"
    else:
        size = space.usable((low + failed) / 2)
        reason = f"it lies between {low}, which passed, and {failed}"
    return Attempt.validating(size, reason) if size and size > low else None


def _expected_bytes(fit: Trial, cap_bytes: int, estimate: Estimate) -> float:
    if _keeps_cache(fit):
        return EXPECTED_FILL * cap_bytes
    return cap_bytes - (1 - EXPECTED_FILL_UNCACHED) * max(0, cap_bytes - estimate.bytes_at(0))


def _keeps_cache(trial: Trial) -> bool:
    return trial.peak_bytes != trial.tensor_peak_bytes


def _forecast(trials: Sequence[Trial], estimate: Estimate, cap_bytes: int, space: Space) -> int | None:
    """The latest replay's answer, if the measured lines bear it out. They do not when samples are packed."""
    forecast = _latest_forecast(trials)
    by_lines = min(estimate.size_for(cap_bytes), space.ceiling)
    is_borne_out = forecast and 0.5 * by_lines <= forecast <= 1.25 * by_lines
    return forecast if is_borne_out else None


def _latest_forecast(trials: Sequence[Trial]) -> int | None:
    return next((trial.forecast_size for trial in reversed(trials) if trial.forecast_size), None)


def _measuring(size: float, high: int, space: Space) -> Attempt:
    """A probe to forecast from. At a prime size, the allocations that follow the size are those that it divides.

    Round numbers have the first three primes in them.
    """
    multiples = range(space.clip(size) // space.multiple, high // space.multiple + 1)
    prime = next((n for n in multiples if n > 5 and all(n % d for d in range(2, math.isqrt(n) + 1))), None)
    chosen = prime * space.multiple if prime and prime * space.multiple <= 2 * size + 3 else min(high, space.clip(size))
    return Attempt(
        chosen, "it is cheap, and large enough to show what each sample costs", with_margin=True, forecast_up_to=high
    )


def _second_trial(fit: Trial, cap_bytes: int, high: int, failure: Trial | None, space: Space) -> Attempt:
    """From one size alone: charge all that the forward pass added to the samples, which errs on the low side."""
    phases = fit.phase_bytes
    added = max(phases.get(Phase.FORWARD, 0), phases.get(Phase.EVALUATION, 0)) - phases.get(Phase.RESIDENT, 0)
    least = 1 if _keeps_cache(fit) else LEAST_SEEN_UNCACHED
    guess = fit.batch_size * (cap_bytes - phases.get(Phase.RESIDENT, 0)) / max(added, least)
    if failure is None and guess * space.probe_share >= high and (size := space.usable(high)):
        return Attempt.validating(size, f"it is the largest allowed, and size {fit.batch_size} left ample room")
    size = min(high, space.clip(max(2 * fit.batch_size, min(guess, high) * space.probe_share)))
    if size == high == space.usable(size):
        return Attempt.validating(size, "it is the largest size that is left to try")
    return _measuring(size, high, space)


def _bisect(low: int, high: int, failure: Trial | None, space: Space) -> Attempt | None:
    """For limits that memory does not predict."""
    if failure is None:
        return _probe(space.clip(4 * low), "there are no memory figures to predict from, and nothing has failed")
    if failure.outcome is Outcome.KERNEL_LIMIT:
        at_limit = space.usable(GRID_LIMIT)
        if at_limit and low < at_limit <= high:
            return Attempt.validating(at_limit, "kernels often have their limit there")
        if low == at_limit and (past_limit := space.snap(GRID_LIMIT) + space.multiple) < failure.batch_size:
            return _probe(past_limit, "it shows whether the limit is just there")
    if high <= low * (1 + CLOSE_ENOUGH / 2):
        return None
    middle = math.sqrt(low * high) if high > 4 * low else (low + high + space.multiple) / 2
    reason = f"it lies between {low}, which fits, and {failure.batch_size}, whose failure memory did not predict"
    return _probe(min(high, max(space.clip(middle), low + space.multiple)), reason)

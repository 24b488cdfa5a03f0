"""What a history of trials proves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchfit.core.records import Limit, Outcome, Trial
from batchfit.search.space import Space


@dataclass(frozen=True)
class Bracket:
    """Fit is not always monotonic, so a fit counts only below the smallest failure."""

    fit: Trial | None
    failure: Trial | None

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Bracket:
        failure = min(filter(bounds_from_above, trials), key=_size, default=None)
        fits = [trial for trial in trials if trial.fits and (failure is None or trial.batch_size < failure.batch_size)]
        return cls(max(fits, key=_size, default=None), failure)


def bounds_from_above(trial: Trial) -> bool:
    return trial.outcome not in (Outcome.FIT, Outcome.TOO_SMALL) and trial.available_size is None


def narrowed(space: Space, trials: Sequence[Trial]) -> Space:
    """The space without the sizes that proved too small, or larger than the data."""
    for trial in trials:
        if trial.outcome is Outcome.TOO_SMALL and trial.batch_size >= space.floor:
            space = replace(
                space, floor=trial.batch_size + space.multiple, first=max(space.first, 2 * trial.batch_size)
            )
        elif trial.available_size is not None:
            space = space.below(trial.available_size, Limit.DATASET)
    return space


def best_validation(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.validation and trial.fits), key=_size, default=None)


def _size(trial: Trial) -> int:
    return trial.batch_size

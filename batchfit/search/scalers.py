"""``power`` and ``binsearch``: history in, next size out, None when done."""

from collections.abc import Sequence

from batchfit.core.records import Trial
from batchfit.search.bracket import Bracket
from batchfit.search.space import Space


def power(trials: Sequence[Trial], space: Space) -> int | None:
    """Double until something fails; halve while nothing has fitted."""
    bracket = Bracket.of(trials)
    if bracket.fit is None:
        if bracket.failure is None:
            return space.clip(space.first)
        return space.clip(bracket.failure.batch_size // 2) if bracket.failure.batch_size > space.floor else None
    if bracket.failure is None and bracket.fit.batch_size < space.ceiling:
        return space.clip(2 * bracket.fit.batch_size)
    return None


def binsearch(trials: Sequence[Trial], space: Space) -> int | None:
    """As ``power``, then bisect until the fit and the failure are neighbours."""
    bracket = Bracket.of(trials)
    if bracket.failure is None:
        return power(trials, space)
    if bracket.fit is None:
        failed = bracket.failure.batch_size
        return space.clip((failed + 1) // 2) if failed > space.floor else None  # rounded up, as Lightning's is
    middle = space.clip((bracket.fit.batch_size + bracket.failure.batch_size) // 2)
    return middle if bracket.fit.batch_size < middle < bracket.failure.batch_size else None

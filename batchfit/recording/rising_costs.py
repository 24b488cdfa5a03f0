"""Tell a run's rise from the chance in its steps' costs."""

import itertools
import math
import statistics

_MOST_DRIFT = 0.8  # between the halves' medians, in spreads; a steady rise has 1
_LEAST_RISE = 0.02  # of the usual cost
_SELDOM = 0.01
_CONVINCING_DRAWS = 20  # more would only make the chance smaller
_NEIGHBOURS = 24  # on either side, that show what a step then usually costs


def rises(costs: list[float]) -> bool:
    low, usual, high = statistics.quantiles(costs, n=4)
    half = len(costs) // 2
    drift = abs(statistics.median(costs[half:]) - statistics.median(costs[:half]))
    return (drift > _MOST_DRIFT * (high - low) or _seldom_falls(costs)) and drift > _LEAST_RISE * usual


def follow_a_schedule(costs: list[float]) -> bool:
    """Whether they rise to their top, and perhaps fall from it, in a more orderly way than chance would."""
    top = costs.index(max(costs))
    sides = costs[:top], costs[:top:-1]
    # A floor that recurs between a few draws is no sign of order.
    around_top = math.prod(_chance_of_rise(side, len(levels_of(side))) for side in sides)
    return min(_chance_of_rise(costs, len(costs)), around_top) < _SELDOM


def levels_of(costs: list[float]) -> set[int]:
    return {round(math.log(cost, 1 + _LEAST_RISE)) for cost in costs if cost > 0}


def _chance_of_rise(costs: list[float], draws: int) -> float:
    """That so many draws split into as few series that never fall. Usual and periodic steps make two."""
    latest: list[float] = []  # of each series, the heaviest first
    for cost in costs:
        for place, last in enumerate(latest):
            if cost >= (1 - _LEAST_RISE) * last:
                latest[place] = max(cost, last)
                break
        else:
            latest.append(cost)
        if len(latest) > 2:
            return 1.0
    draws = min(draws, _CONVINCING_DRAWS)
    orders = math.comb(2 * draws, draws) / (draws + 1) if len(latest) == 2 else 1  # Catalan's number
    return orders / math.factorial(draws)


def as_at_the_end(costs: list[float]) -> list[float]:
    """What each draw would have cost in the latest steps. Empty if chance cannot be told from the rise."""
    if len(costs) < 3 * _NEIGHBOURS or _seldom_falls(costs):
        return []
    last = len(costs) - _NEIGHBOURS
    # The lower quartile holds still where most draws end on a floor.
    levels = [sorted(costs[start : start + _NEIGHBOURS])[_NEIGHBOURS // 4] for start in range(last + 1)]
    # The higher of the two sides, or the steps just after a leap would look like outliers.
    around = (max(levels[max(0, at - _NEIGHBOURS)], levels[min(at, last)]) for at in range(len(costs)))
    return [cost * levels[-1] / max(1.0, level) for cost, level in zip(costs, around, strict=True)]


def _seldom_falls(costs: list[float]) -> bool:
    return sum(after < before for before, after in itertools.pairwise(costs)) < len(costs) / 4

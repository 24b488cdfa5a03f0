import math
import random
from statistics import NormalDist

import pytest

from batchfit.core.extremes import Tail

DRAWS = 10_000
SCORE = -NormalDist().inv_cdf(0.01 / DRAWS)


def log_normal(count, spread=0.3):
    """The quantiles, so that no seed is involved."""
    return [math.exp(spread * NormalDist().inv_cdf(rank / (count + 1))) for rank in range(1, count + 1)]


@pytest.mark.parametrize(
    "values", [[], [3], [1, 2, 4] * 50 + [8], [*range(1, 100), *[200] * 5], [min(2, one) for one in log_normal(1000)]]
)
def test_a_top_that_recurs_or_a_few_distinct_values_are_a_bound(values):
    tail = Tail.of(values)
    assert tail.is_bounded
    assert tail.extreme(1e9) == tail.top == max(values, default=0)


@pytest.mark.parametrize("count, most", [(30, 1.7), (300, 1.25), (3000, 1.1)])
def test_a_log_normal_extreme_is_safe_and_gets_tighter_with_more_draws(count, most):
    assert 1 <= Tail.of(log_normal(count)).extreme(DRAWS) / math.exp(0.3 * SCORE) <= most


def test_a_tail_that_thins_out_towards_a_bound_stays_near_it():
    chance = random.Random(0)
    tail = Tail.of([chance.uniform(0.4, 1) * chance.uniform(0.4, 1) for _ in range(2000)])
    assert not tail.is_bounded
    assert 1 <= tail.extreme(DRAWS) <= 1.2


def test_a_few_outliers_count_as_the_top_but_do_not_set_the_slope():
    assert Tail.of([*log_normal(1000), 40, 50]).extreme(DRAWS) == 50


def test_the_extreme_rises_with_the_draws():
    tail = Tail.of(log_normal(300))
    assert tail.top == tail.extreme(0) < tail.extreme(100) < tail.extreme(DRAWS)

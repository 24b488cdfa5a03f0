import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchfit import Plan, plan_batches
from batchfit.core.plan import best_plan

seeded = settings(derandomize=True, max_examples=500, deadline=None)


@pytest.mark.parametrize(
    ("arguments", "plan"),
    [
        ((256, 100), Plan(64, 4)),
        ((256, 300), Plan(256, 1)),
        ((256, 255), Plan(128, 2)),
        ((512, 48, 4), Plan(32, 4, 4)),
        ((65536, 511), Plan(256, 256)),
        ((1009, 100), Plan(100, 10)),
        ((1009, 99), Plan(92, 11)),
        ((1009, 1009), Plan(1009, 1)),
        ((1001, 300, 4), Plan(250, 1, 4)),
        ((17, 8), Plan(1, 17)),
    ],
)
def test_known_plans(arguments, plan):
    assert plan_batches(*arguments) == plan


@seeded
@given(st.integers(1, 5000), st.integers(1, 600), st.integers(1, 8))
def test_plan_is_the_fewest_exact_steps_or_a_much_shorter_near_one(per_rank, max_size, world_size):
    target = per_rank * world_size
    plan = plan_batches(target, max_size, world_size)
    fewest_exact = next(n for n in range(1, per_rank + 1) if per_rank % n == 0 and per_rank // n <= max_size)
    assert 1 <= plan.micro_batch_size <= max_size
    if plan.effective_batch_size == target:
        assert plan.accumulation_steps == fewest_exact
    else:
        assert abs(plan.effective_batch_size - target) <= 0.01 * target
        assert plan.accumulation_steps * 2.5 < fewest_exact
    if max_size >= 100:
        assert plan.accumulation_steps <= 2.5 * (math.ceil(per_rank / max_size) + 1) or per_rank < 100


@seeded
@given(st.integers(1, 5000), st.integers(1, 600), st.integers(1, 4), st.integers(1, 20), st.sampled_from([1, 2, 8]))
def test_a_plans_own_micro_batch_leads_back_to_it(target, max_size, world_size, min_size, multiple_of):
    if plan := best_plan(target, max_size, world_size, min_size, multiple_of):
        assert plan.micro_batch_size >= min_size
        assert plan.micro_batch_size % multiple_of == 0
        assert best_plan(target, plan.micro_batch_size, world_size, min_size, multiple_of) == plan


@pytest.mark.parametrize(
    ("arguments", "named"), [((0, 4), "target"), ((4, 2.5), "max_size"), ((10, 8, 4), "world_size")]
)
def test_impossible_plans_name_the_argument(arguments, named):
    with pytest.raises(ValueError, match=named):
        plan_batches(*arguments)

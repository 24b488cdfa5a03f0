"""The search as a pure function, against simulated devices."""

import math
import random
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from batchfit.core.errors import InputError
from batchfit.core.plan import best_plan
from batchfit.core.records import Limit, Outcome, Trial
from batchfit.core.settings import MODES, Settings
from batchfit.search import limited_by, next_attempt
from batchfit.search.bracket import best_validation
from batchfit.search.space import Space

BUDGET = 10**9
seeded = settings(derandomize=True, max_examples=600, deadline=None)


def device(per_sample, fixed=10**8, optimizer=0, waste=lambda size: 1.0, outcome=lambda size: None):
    def run(attempt, margin):
        size, cap = attempt.size, int(BUDGET * (1 - margin * attempt.with_margin))
        phases = {"resident": fixed, "forward": int(fixed + per_sample * size), "optimizer": fixed + optimizer}
        peak = int(max(phases.values()) * waste(size))
        result = outcome(size) or (Outcome.FIT if peak <= cap else Outcome.OUT_OF_MEMORY)
        figures = {"budget_bytes": BUDGET, "cap_bytes": cap, "phase_bytes": phases, "validation": attempt.validation}
        return Trial(size, result, 3, peak, **figures)

    return run


def simulate(run, length=None, **options):
    space = Space.of(Settings(**options))
    space = space.below(length, Limit.DATASET) if length else space
    trials = []
    while attempt := next_attempt(trials, space):
        trials.append(run(attempt, space.settings.margin))
        assert len(trials) < 80
    best = best_validation(trials)
    return best and best.batch_size, best and limited_by(trials, space), trials


def bumpy(seed):
    return lambda size: 1 + 0.15 * random.Random(f"{seed} {size}").random()


def is_usable(size, target, limits):
    allowed = size >= limits["min_size"] and size % limits["multiple_of"] == 0
    return allowed and (not target or best_plan(target, size, 1, limits["min_size"], limits["multiple_of"]))


@seeded
@given(
    mode=st.sampled_from(MODES),
    per_sample=st.integers(10**4, 10**9),
    seed=st.none() | st.integers(0, 99),
    min_size=st.sampled_from([1, 1, 3, 16]),
    max_size=st.none() | st.integers(1, 3000),
    multiple_of=st.sampled_from([1, 1, 3, 8]),
    length=st.none() | st.integers(24, 10**5),
    target=st.none() | st.integers(1, 5000),
    max_trials=st.sampled_from([1, 3, 25, None]),
)
def test_the_answer_ran_under_the_margin_and_every_trial_respects_the_limits(
    mode, per_sample, seed, min_size, max_size, multiple_of, length, target, max_trials
):
    run = device(per_sample, waste=bumpy(seed)) if seed else device(per_sample)
    limits = {"min_size": min_size, "max_size": max_size, "multiple_of": multiple_of, "max_trials": max_trials}
    try:
        size, _, trials = simulate(run, length, mode=mode, target_batch_size=target, **limits)
    except InputError:
        assume(False)
    ceiling = min(filter(None, [max_size, length, target and target * 1.01]), default=math.inf)
    assert all(min_size <= t.batch_size <= ceiling and t.batch_size % multiple_of == 0 for t in trials)
    if size is None:
        # The smallest size that any plan uses must really be too large.
        smallest = next((n for n in range(1, int(min(ceiling, 5050)) + 1) if is_usable(n, target, limits)), None)
        assert smallest is None or (10**8 + per_sample * smallest) * (1.15 if seed else 1) > 0.95 * BUDGET
    else:
        assert any(t.batch_size == size and t.fits and t.validation and t.peak_bytes <= 0.95 * BUDGET for t in trials)


@seeded
@given(st.integers(10**5, 10**8))
def test_binsearch_finds_the_exact_maximum_and_power_the_power_of_two_below(per_sample):
    largest, with_margin = 9 * 10**8 // per_sample, 85 * 10**7 // per_sample
    size, limit, trials = simulate(device(per_sample), mode="binsearch")
    assert max(t.batch_size for t in trials if t.fits) == largest
    assert with_margin - 1 <= size <= with_margin
    assert limit == "memory"
    assert simulate(device(per_sample), mode="power")[:2] == (2 ** int(math.log2(with_margin)), "memory")


@seeded
@given(st.integers(10**4, 10**7), st.integers(0, 7 * 10**8), st.floats(1.0, 1.1))
def test_auto_needs_few_trials_where_memory_is_linear_even_if_the_optimizer_dominates(per_sample, optimizer, waste):
    size, limit, trials = simulate(device(per_sample, optimizer=optimizer, waste=lambda size: waste))
    assert size >= 0.93 * (0.95 * BUDGET / waste - 10**8) / per_sample
    assert len(trials) <= 6
    assert limit == "memory"


@seeded
@given(st.integers(3, 5000))
def test_auto_is_not_much_worse_than_bisection_when_prediction_misleads(cliff):
    run = device(10**5, outcome=lambda size: Outcome.OUT_OF_MEMORY if size > cliff else None)
    size, _, trials = simulate(run, max_trials=60)
    assert 0.9 * cliff <= size <= cliff
    assert len(trials) <= max(14, len(simulate(run, mode="binsearch", max_trials=60)[2]) + 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_size": 100}, (100, "max_size")),
        ({"length": 77}, (77, "dataset")),
        ({"target_batch_size": 96}, (96, "target")),
        ({"target_batch_size": 96, "world_size": 4}, (24, "target")),
        ({"target_batch_size": 2048}, (512, "memory")),
        ({"max_size": 100, "multiple_of": 16}, (96, "max_size")),
        ({"max_size": 1}, (1, "max_size")),
    ],
)
def test_limited_by_names_what_stopped_the_search(mode, options, expected):
    assert simulate(device(10**6), mode=mode, **options)[:2] == expected


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_max_trials_counts_the_validation(mode):
    size, limit, trials = simulate(device(10**3), mode=mode, max_trials=4)
    assert (size, limit, len(trials)) == (8, "max_trials", 4)


def test_a_target_that_fits_takes_one_trial():
    assert len(simulate(device(10**6), target_batch_size=512)[2]) == 1


@pytest.mark.parametrize("mode", MODES)
def test_sizes_that_are_too_small_move_the_search_up(mode):
    run = device(10**6, outcome=lambda size: Outcome.TOO_SMALL if size < 7 else None)
    assert simulate(run, mode=mode)[0] >= 512


def test_auto_finds_the_grid_limit_without_bisecting():
    size, limit, trials = simulate(device(10**3, outcome=lambda size: Outcome.KERNEL_LIMIT if size > 65535 else None))
    assert (size, limit) == (65535, "kernel")
    assert len(trials) <= 6


@pytest.mark.parametrize("per_sample", [10**5, 10**3, 7])
def test_binsearch_converges_at_any_size_unless_max_trials_is_given(per_sample):
    _, limit, trials = simulate(device(per_sample), mode="binsearch")
    assert (max(t.batch_size for t in trials if t.fits), limit) == (9 * 10**8 // per_sample, "memory")
    _, limit, trials = simulate(device(per_sample), mode="binsearch", max_trials=25)
    assert (len(trials), limit) == (25, "max_trials")


def test_sizes_that_only_replays_refuse_are_not_bisected_with_probes():
    plain = device(2 * 10**5)

    def run(attempt, margin):
        trial = plain(attempt, margin)
        is_refused = trial.fits and attempt.validation and attempt.size > 900
        return replace(trial, outcome=Outcome.OUT_OF_MEMORY, forecast_size=900) if is_refused else trial

    size, _, trials = simulate(run, max_trials=None)
    assert size == 900
    assert len(trials) <= 9


@pytest.mark.parametrize("after_failure", [None, 850])
def test_a_forecast_that_a_trial_has_disproved_is_not_tried_again_one_size_lower(after_failure):
    plain = device(8 * 10**5, outcome=lambda size: Outcome.OUT_OF_MEMORY if size > 960 else None)

    def run(attempt, margin):
        trial = plain(attempt, margin)
        return replace(trial, forecast_size=min(1040, attempt.forecast_up_to or 0) if trial.fits else after_failure)

    size, _, trials = simulate(run, max_trials=None)
    failed = [trial.batch_size for trial in trials if not trial.fits]
    assert size >= 0.94 * 960
    assert not [one for one in failed if one + 1 in failed]


def beside_a_pile(limit, forecast_of_probes=None):
    """Probes fit far above it, as they build no pile. A validation that gets to its end forecasts it."""
    plain = device(2 * 10**5)

    def run(attempt, margin):
        trial = plain(attempt, margin)
        if not attempt.validation:
            return replace(trial, forecast_size=attempt.forecast_up_to and forecast_of_probes)
        if attempt.size <= limit:
            return replace(trial, forecast_size=attempt.forecast_up_to and min(limit, attempt.forecast_up_to))
        is_refused = attempt.size <= 1.3 * limit
        return replace(
            trial, outcome=Outcome.OUT_OF_MEMORY, forecast_size=limit if is_refused else attempt.size * 2 // 3
        )

    return run


@pytest.mark.parametrize("limit", range(600, 4000, 300))
def test_beside_a_pile_the_forecasts_of_validations_are_followed(limit):
    size, _, trials = simulate(beside_a_pile(limit), max_trials=None)
    assert 0.9 * limit <= size <= limit
    assert len(trials) <= 8


def test_misses_that_were_never_replayed_do_not_widen_the_step_below_a_forecast():
    plain = device(2 * 10**5)
    first = next(trial.batch_size for trial in simulate(plain, max_trials=None)[2] if trial.validation)
    limit = int(0.82 * first)

    def run(attempt, margin):
        trial = plain(attempt, margin)
        if not attempt.validation or attempt.size <= limit:
            return replace(trial, forecast_size=attempt.size if attempt.validation else None)
        is_replayed = attempt.size < 0.9 * first
        return replace(trial, outcome=Outcome.OUT_OF_MEMORY, forecast_size=limit if is_replayed else None)

    size, *_ = simulate(run, max_trials=None)
    assert 0.95 * limit <= size <= limit


def test_lines_that_a_computed_pile_has_flattened_lead_to_no_enormous_probe():
    plain = device(10**6, fixed=6 * 10**8)

    def run(attempt, margin):
        trial = plain(attempt, margin)
        phases = {"forward": max(trial.phase_bytes["forward"], 7 * 10**8)}
        return replace(trial, phase_bytes=phases, piled_bytes={"forward": 5 * 10**8})

    size, _, trials = simulate(run, max_trials=None)
    assert size >= 300 and max(trial.batch_size for trial in trials) < 10_000


def test_a_probe_that_refutes_flat_lines_is_followed_by_a_far_smaller_one():
    def run(attempt, margin):
        return device(per_sample=10**6 if attempt.size > 2000 else 100)(attempt, margin)

    size, _, trials = simulate(run)
    refuted = next(number for number, trial in enumerate(trials) if not trial.fits)
    assert size <= 2000 and not trials[refuted].validation
    assert trials[refuted + 1].batch_size < trials[refuted].batch_size / 2

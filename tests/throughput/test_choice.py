"""Which sizes are timed and which is chosen, against simulated speeds."""

import random

import pytest

from batchfit.core.requests import Stretch, Timed
from batchfit.core.settings import Settings
from batchfit.report.throughput import about_curve
from batchfit.search.fastest import chosen_from, curve_of, next_to_time, timing_of
from batchfit.search.space import Space


def saturating(half):
    return lambda size: size / (size + half)


def falling_after(size_that_fits_the_cache, half=8):
    return lambda size: saturating(half)(size) * (1 if size <= size_that_fits_the_cache else 0.6)


def timed(*speeds, loader_share=0.0, has_workers=False):
    return Timed(tuple(Stretch(100, 100 / speed, 100 / speed * loader_share) for speed in speeds), has_workers)


def simulate(speed, largest, noise=0.0, seed=0, **options):
    chance, runs, space = random.Random(seed), {}, Space.of(Settings(max_size=largest, **options))
    while size := next_to_time(runs, largest, space):
        runs.setdefault(size, []).append(timed(*(speed(size) * chance.gauss(1, noise) for _ in range(5))))
        assert sum(map(len, runs.values())) < 30
    return chosen_from(curve_of(runs)).batch_size, runs


@pytest.mark.parametrize("largest", [3, 40, 700, 50_000])
@pytest.mark.parametrize("speed", [saturating(1), saturating(20), saturating(5000), *map(falling_after, (24, 64, 300))])
def test_the_choice_is_within_5_percent_of_the_best_of_all_sizes(speed, largest):
    size, runs = simulate(speed, largest)
    assert speed(size) >= 0.95 * max(map(speed, range(1, largest + 1)))
    assert max(runs) == largest


def test_of_sizes_that_are_as_fast_the_smallest_is_chosen():
    assert simulate(lambda size: min(size, 32), 5000)[0] == 32


def test_a_speed_that_still_rises_takes_few_timings():
    size, runs = simulate(saturating(5000), 700)
    assert (size, sum(map(len, runs.values()))) == (700, 4)


def test_a_lucky_timing_is_repeated_and_the_drift_that_it_shows_counts_for_every_size():
    runs, space = {}, Space.of(Settings(max_size=700))
    while size := next_to_time(runs, 700, space):
        luck = 1.5 if size == 256 and size not in runs else 1
        runs.setdefault(size, []).append(timed(*[saturating(200)(size) * luck] * 5))
    curve = curve_of(runs)
    assert chosen_from(curve).batch_size == 700
    assert min(timing.noise for timing in curve) > 0.03
    assert any("uncertain" in warning for warning in about_curve(curve, 700))


@pytest.mark.parametrize(("drift", "least", "most"), [(0.005, 1, 12), (0.15, 13, 24)])
def test_a_machine_that_drifts_much_gets_more_repeats(drift, least, most):
    def repeats(seed):
        chance, runs, space = random.Random(seed), {}, Space.of(Settings(max_size=1000))
        while size := next_to_time(runs, 1000, space):
            runs.setdefault(size, []).append(timed(*[saturating(4)(size) * chance.gauss(1, drift)] * 5))
        return sum(len(own) - 1 for own in runs.values())

    counts = sorted(map(repeats, range(11)))
    assert counts[5] >= least
    assert counts[-1] <= most


@pytest.mark.parametrize("seed", range(5))
def test_where_noise_could_decide_sizes_are_timed_again(seed):
    size, runs = simulate(saturating(4), 1000, noise=0.03, seed=seed)
    assert len(runs[size]) > 1
    assert saturating(4)(size) >= 0.95 * saturating(4)(1000)


@pytest.mark.parametrize(
    ("options", "is_allowed"),
    [
        ({"multiple_of": 12}, lambda size: size % 12 == 0),
        ({"min_size": 50}, lambda size: size >= 50),
        ({"target_batch_size": 360}, lambda size: 360 % size == 0),
    ],
)
def test_only_sizes_that_could_be_the_answer_are_timed(options, is_allowed):
    _, runs = simulate(falling_after(64), 360, **options)
    assert len(runs) > 2 and all(map(is_allowed, runs))


def test_one_disturbed_stretch_shows_in_the_noise_but_not_in_the_speed():
    timing = timing_of(8, [timed(100, 100, 10, 100, 100)])
    assert timing.samples_per_second == pytest.approx(100)
    assert timing.noise == pytest.approx(0.18)


@pytest.mark.parametrize(
    ("share", "has_workers", "is_bound"),
    [(0.3, True, True), (0.05, True, False), (0.3, False, False), (0.7, False, True)],
)
def test_the_loader_sets_the_pace_sooner_where_workers_should_hide_it(share, has_workers, is_bound):
    assert timing_of(8, [timed(100, loader_share=share, has_workers=has_workers)]).is_loader_bound is is_bound


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_a_size_that_was_timed_while_the_machine_was_slow_loses_nothing_by_it(power):
    def run(speed, *machine_speeds):
        return Timed(tuple(Stretch(100, 100 / (speed * own**power), 0, own) for own in machine_speeds), False)

    small, large = curve_of({8: [run(92, 1.0, 1.2, 1.1)], 16: [run(100, 0.7, 0.8, 0.6)]})
    assert small.samples_per_second / large.samples_per_second == pytest.approx(0.92)

import numpy as np
import pytest

from batchfit.buckets.sample_cost import SampleCost, telling_shapes
from batchfit.data.length_ranges import choose_bounds, members_of
from benchmarks.buckets import texts


def by_tokens(lengths):
    return 4000 / lengths.sum(axis=1)


def steps_in(lengths, bounds):
    members = members_of(lengths, sorted(bounds, key=sum))
    assert sorted(np.concatenate(members)) == list(range(len(lengths)))
    return sum(len(keys) / by_tokens(lengths[keys].max(axis=0, keepdims=True))[0] for keys in members if len(keys))


def test_the_ranges_leave_little_padding():
    lengths = np.array(texts(20_000, 0))[:, None]
    assert steps_in(lengths, choose_bounds(lengths, by_tokens)) < 1.12 * lengths.sum() / 4000


def test_two_fields_are_cut_apart_so_that_their_longest_samples_never_meet():
    lengths = np.array([(500, 10), (10, 500), (10, 10)] * 300)
    assert sorted(choose_bounds(lengths, by_tokens)) == [(10, 10), (10, 500), (500, 10)]


def test_a_range_that_saves_no_step_is_not_made():
    assert choose_bounds(np.array([[10], [20], [30]]), by_tokens) == [(30,)]


def test_the_fit_finds_the_cost_of_shapes_that_were_not_measured():
    def largest(source, target):
        return 1e7 / (300 + 40 * source + 900 * target + 2 * source * target + source**2)

    shapes = [(source, target) for source in (8, 30, 120, 500) for target in (8, 30, 120, 500)]
    chosen = telling_shapes(shapes)
    assert (len(chosen), chosen[0]) == (7, (500, 500))
    cost = SampleCost.fit({shape: largest(*shape) for shape in chosen})
    assert cost.largest_sizes(np.array(shapes)) == pytest.approx([largest(*shape) for shape in shapes], rel=0.02)


def test_noise_never_makes_a_longer_sample_cheaper():
    cost = SampleCost.fit({(10,): 100, (50,): 20, (200,): 11, (400,): 12})
    assert (np.diff(cost.largest_sizes(np.arange(1, 2000)[:, None])) <= 0).all()

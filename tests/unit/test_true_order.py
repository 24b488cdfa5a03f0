"""What a fixed order lets a search assume: which samples can meet, and not where batches begin."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from batchfit.core.settings import Settings
from batchfit.data.profile import profile_data
from batchfit.data.source import BatchSource
from batchfit.data.splitting import filled
from batchfit.data.true_order import OrderedLengths
from batchfit.memory.batch_shapes import Batch
from benchmarks.data import Sequences, pad


def ordered(*fields, drops_last=False):
    lengths = np.array(fields).T
    return OrderedLengths(lengths, lengths.sum(axis=1), drops_last)


def with_one(count, longest, position):
    return [longest if index == position else 1 for index in range(count)]


@pytest.mark.parametrize("drops_last", [False, True])
@pytest.mark.parametrize("position", [0, 9, 10, 100, 102])
def test_the_longest_sample_is_in_a_full_batch_wherever_it_stands(position, drops_last):
    assert ordered(with_one(103, 50, position), drops_last=drops_last).heaviest(10) == [Batch(10, (50,))]


@pytest.mark.parametrize(("other", "meet"), [(10, True), (18, True), (19, False)])
def test_samples_meet_if_any_shift_of_the_boundaries_would_join_them(other, meet):
    heaviest = ordered(with_one(100, 50, 9), with_one(100, 40, other)).heaviest(10)
    assert {batch.lengths for batch in heaviest} == ({(50, 40)} if meet else {(50, 1), (1, 40)})


def test_every_run_of_consecutive_samples_is_bounded_by_one_of_the_heaviest():
    chance = random.Random(0)
    for _ in range(200):
        count, size = chance.randint(1, 40), chance.randint(1, 45)
        order = ordered(*([chance.randint(1, 30) for _ in range(count)] for _ in range(chance.randint(1, 3))))
        heaviest = order.heaviest(size)
        assert {batch.samples for batch in heaviest} == {min(size, count)}
        for start in range(count):
            longest = order.lengths[start : start + size].max(axis=0)
            assert any((longest <= batch.lengths).all() for batch in heaviest)


@pytest.mark.parametrize("position", [0, 55, 102])
def test_shifted_data_keeps_its_longest_sample_and_fills_its_batch(position):
    order, chance = ordered(with_one(103, 50, position)), random.Random(0)
    epochs = [order.shifted(10, True, chance).epoch(10, 100, chance) for _ in range(50)]
    assert all(Batch(10, (50,)) in epoch for epoch in epochs)
    assert len({epoch[-1].samples for epoch in epochs}) > 5


def test_shifted_data_puts_its_last_sample_in_short_batches_of_many_sizes():
    order, chance = ordered(with_one(103, 50, 102)), random.Random(0)
    last = {order.shifted(10, False, chance).epoch(10, 100, chance)[-1] for _ in range(100)}
    assert last == {Batch(samples, (50,)) for samples in range(1, 11)}


def test_shifted_data_brings_a_long_sample_forward_whatever_its_other_fields_hold():
    order, chance = ordered(with_one(200, 2, 0), with_one(200, 50, 22)), random.Random(0)
    assert any(order.shifted(10, False, chance).first(10, 2, chance)[1].lengths[1] == 50 for _ in range(20))


def test_a_sampled_epoch_keeps_its_longest_batch():
    epoch = ordered(with_one(10_003, 50, 7000)).epoch(10, 12, random.Random(0))
    assert len(epoch) <= 13
    assert Batch(10, (50,)) in epoch
    assert epoch[-1] == Batch(3, (1,))


def worst_shapes(loader_at, size):
    scan = profile_data({"data": lambda size: [loader_at(size)]}, Settings()).scans["data"][0]
    return {tuple(make()[0].shape) for make in BatchSource(loader_at(size), scan, size).worst}


def test_a_sampler_that_gives_long_samples_small_batches_keeps_them():
    data = Sequences(with_one(41, 50, 40))

    def loader_at(size):
        usual = [list(range(start, min(start + size, 40))) for start in range(0, 40, size)]
        return DataLoader(data, batch_sampler=[*usual, [40]], collate_fn=pad)

    assert worst_shapes(loader_at, 7) == {(1, 50)}


def test_a_batch_is_filled_along_the_axis_that_shows_its_size():
    batch = {"tokens": torch.arange(10).reshape(5, 2), "labels": np.array([7, 8]), "names": ["a", "b"], "step": 3}
    full = filled(batch, 2, 3, axis=1)
    assert full["tokens"][0].tolist() == [0, 1, 0]
    assert (full["labels"].tolist(), full["names"], full["step"]) == ([7, 8, 7], ["a", "b", "a"], 3)


def test_a_packed_batch_is_not_filled():
    batch = {"nodes": torch.ones(17, 4), "labels": torch.ones(2)}
    assert filled(batch, 2, 3, axis=0) is batch

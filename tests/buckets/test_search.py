import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import batchfit
from benchmarks import models
from benchmarks.buckets import Bucketed, search, texts, translations
from benchmarks.data import Sequences, pad
from benchmarks.runs import full_run
from benchmarks.workload import Workload, classify

TAGGER = Workload("tagger", 1536, partial(models.Tagger, 128, 1, 8000), Sequences(texts(2500, 0)), collate=pad)
TINY = replace(TAGGER, model=partial(models.Tagger, 8, 1, 10), dataset=Sequences(texts(60, 0, 8, 0.5)))


def test_a_size_for_each_length_survives_in_far_fewer_steps(gpu):
    buckets = gpu.run(1536, search, TAGGER)
    assert buckets.validated
    assert len(buckets.batch_sampler()) <= 2500 / buckets.ranges[-1].batch_size / 3
    assert sum(not trial.validation for trial in buckets.trials) < len(buckets.ranges)
    assert buckets.token_budget == min(one.batch_size * one.lengths[0] for one in buckets.ranges)
    run = Bucketed(**vars(TAGGER), buckets=buckets)
    assert gpu.survives(1536, full_run, run, 100)
    assert not gpu.survives(1536, full_run, run, 135)


def test_two_lengths_and_evaluation_survive_too(gpu):
    data = {"dataset": translations(1200, 0), "val_dataset": translations(40, 1)}
    workload = replace(TAGGER, model=partial(models.Translator, 64, 1, 16000), **data)
    buckets = gpu.run(1536, search, workload, isolation="none", multiple_of=2)
    assert len(buckets.fields) == 2
    assert all(one.batch_size % 2 == 0 or one.batch_size == one.samples for one in buckets.ranges)
    for key, number in enumerate(buckets.range_of_sample):
        lengths = zip(workload.dataset[key], buckets.ranges[number].lengths, strict=True)
        assert all(len(field) <= most for field, most in lengths)
    assert gpu.survives(1536, full_run, Bucketed(**vars(workload), buckets=buckets), 100)


def test_a_sample_too_long_for_the_device_is_named(gpu):
    with pytest.raises(batchfit.DoesNotFitError, match=r"length up to 30000: .*Batch size 1 does not fit"):
        gpu.run(1536, search, replace(TAGGER, dataset=Sequences([10, 30_000, 20])), isolation="none")


def on_the_cpu(data, model=TINY.model, step=classify, **options):
    options = {"device": "cpu", "isolation": "none", "progress": False} | options
    return batchfit.find_bucket_sizes(model, data, step, **options)


def test_max_size_binds_and_the_model_is_left_as_it_was():
    model = TINY.model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    buckets = on_the_cpu(TINY.loader(2), model, max_size=6)
    assert ([one.batch_size for one in buckets.ranges], buckets.limited_by) == ([6], "max_size")
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert "1 range(s) with 6 to 6 samples" in str(buckets)
    assert batchfit.Buckets.from_json(buckets.to_json()) == buckets


def test_samples_of_one_shape_make_one_range():
    buckets = on_the_cpu(TensorDataset(torch.ones(30, 4), torch.ones(30, dtype=torch.long)), nn.Linear(4, 2))
    assert [(one.lengths, one.batch_size) for one in buckets.ranges] == [((), 30)]
    assert buckets.limited_by == "dataset"


class Cropped(Sequences):
    def __getitem__(self, index):
        return (torch.ones(random.randint(2, 50), dtype=torch.long),)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TINY.dataset)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (DataLoader(Stream(), collate_fn=pad), "an index and a length"),
        (
            DataLoader(TINY.dataset, sampler=WeightedRandomSampler([1] * 60, 60), collate_fn=pad),
            "WeightedRandomSampler",
        ),
        (DataLoader(Cropped([1] * 5000), collate_fn=pad), "another shape"),
        (TINY.dataset, "collate function that pads"),
    ],
)
def test_data_that_cannot_be_sorted_by_length_is_refused_with_the_reason(data, said):
    with pytest.raises(ValueError, match=said):
        on_the_cpu(data)


class ByTokens(Workload):
    def loader(self, size):
        lengths, batches = self.dataset.lengths[0], [[]]
        for key in sorted(range(len(lengths)), key=lengths.__getitem__):
            batches += [[]] * (bool(batches[-1]) and (len(batches[-1]) + 1) * lengths[key] > size)
            batches[-1].append(key)
        return DataLoader(self.dataset, batch_sampler=random.Random(0).sample(batches, len(batches)), collate_fn=pad)


def search_a_token_budget(workload):
    return batchfit.find_batch_size(workload.model, workload.loader, classify, isolation="none", progress=False)


def test_a_token_budget_can_exceed_the_number_of_samples(gpu):
    workload = ByTokens(**vars(replace(TAGGER, dataset=Sequences(texts(800, 0, longest=256)))))
    result = gpu.run(1536, search_a_token_budget, workload)
    assert (result.batch_size > 4 * 800, result.limited_by) == (True, "memory")
    assert gpu.survives(1536, full_run, workload, result.batch_size)


def sizes_before_and_after_the_caller_has_a_context():
    data = Sequences([16] * 300 + [64] * 100)
    workload = replace(TAGGER, model=lambda: nn.Sequential(nn.Embedding(2, 8), nn.Linear(8, 8000)), dataset=data)
    before = search(workload, memory_limit="500MiB")
    torch.ones(1, device="cuda")
    return before.token_budget, search(workload, memory_limit="500MiB").token_budget


def test_the_callers_own_context_takes_nothing_from_a_memory_limit(gpu):
    before, after = gpu.run(2048, sizes_before_and_after_the_caller_has_a_context)
    assert after >= 0.9 * before

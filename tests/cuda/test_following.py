"""Runs that change as they go. Each function without ``test_`` runs on the GPU."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from batchfit.lightning import Tuner
from benchmarks.changes import Scores, with_callback
from benchmarks.finders import measure
from benchmarks.generated import drawn_workload
from benchmarks.runs import full_run
from tests.lightning.modules import trainer

MEMORY_MIB = 2048


def samples(count, tokens=64):
    return TensorDataset(torch.zeros(1, tokens, 4).expand(count, -1, -1))


def network():
    return nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1))


def regularised_every(interval):
    calls = itertools.count(1)

    def step(model, batch):
        loss = model(batch[0]).mean()
        if next(calls) % interval == 0:
            loss = loss + model(batch[0]).mean()
        return loss

    return step


def size_with_a_late_step(**options):
    return batchfit.find_batch_size(network(), samples(20_000), regularised_every(40), loop="lean", **options)


def train_with_a_late_step(size):
    model, step = network().cuda(), regularised_every(40)
    optimizer = torch.optim.AdamW(model.parameters())
    for (inputs,) in DataLoader(samples(size * 90), size):
        optimizer.zero_grad()
        step(model, [inputs.cuda()]).backward()
        optimizer.step()


def test_what_a_step_function_does_every_so_often_is_reached(gpu):
    result = gpu.run(MEMORY_MIB, size_with_a_late_step)
    assert result.coverage.reached_end
    assert not result.coverage.unreached
    assert gpu.survives(MEMORY_MIB, train_with_a_late_step, result.batch_size)
    assert not gpu.survives(MEMORY_MIB, train_with_a_late_step, int(result.batch_size / 0.8))


def briefly(search, *arguments, **options):
    """Just past the late step, however slow the machine is."""
    with (
        mock.patch("batchfit.trial.user_code._USUAL_STEPS", 15),
        mock.patch("batchfit.finder.following._RUNNING_ON_SECONDS", 1e6),
    ):
        return search(*arguments, **options)


def test_in_this_process_the_trials_run_on_and_the_rest_is_said(gpu):
    result = gpu.run(MEMORY_MIB, briefly, size_with_a_late_step, isolation="none")
    assert not result.validated
    assert "Only its first 45 steps were sized" in result.unseen[0]
    assert gpu.survives(MEMORY_MIB, train_with_a_late_step, int(result.batch_size * 1.15))
    assert not gpu.survives(MEMORY_MIB, train_with_a_late_step, int(result.batch_size / 0.65))


def of_many_lengths(**options):
    return DataLoader([torch.zeros(16 << (key % 4), 4) for key in range(6000)], collate_fn=padded, **options)


def padded(sequences):
    return [nn.utils.rnn.pad_sequence(sequences, batch_first=True)]


def buckets_with_a_late_step(isolation):
    arguments = network(), of_many_lengths(), regularised_every(40)
    return batchfit.find_bucket_sizes(*arguments, loop="lean", isolation=isolation)


def train_in_buckets(buckets, share):
    ranges = [replace(one, batch_size=int(one.batch_size * share)) for one in buckets.ranges]
    loader = of_many_lengths(batch_sampler=replace(buckets, ranges=ranges).batch_sampler())
    model, step = network().cuda(), regularised_every(40)
    optimizer = torch.optim.AdamW(model.parameters())
    for (inputs,) in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 200):
        optimizer.zero_grad()
        step(model, [inputs.cuda()]).backward()
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["process", "none"])
def test_late_work_is_reached_with_a_size_for_each_length(gpu, isolation):
    buckets = gpu.run(MEMORY_MIB, briefly, buckets_with_a_late_step, isolation)
    assert (buckets.validated, len(buckets.unseen)) == ((True, 0) if isolation == "process" else (False, 1))
    assert gpu.survives(MEMORY_MIB, train_in_buckets, buckets, 1.0)
    assert not gpu.survives(MEMORY_MIB, train_in_buckets, buckets, 1.4 if buckets.validated else 1.7)


class Growing(lightning.LightningModule):
    """Its samples double in length in the last epoch, and its validation keeps something of each."""

    def __init__(self, validated):
        super().__init__()
        self.net, self.batch_size, self.validated, self.scores = network(), 2, validated, []

    def training_step(self, batch):
        return self.net(batch[0]).mean()

    def validation_step(self, batch):
        self.scores.append(self.net(batch[0]).expand(-1, -1, 256).clone())

    def on_validation_epoch_end(self):
        torch.cat(self.scores)
        self.scores.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(samples(8000, 64 if self.current_epoch < 2 else 128), self.batch_size)

    def val_dataloader(self):
        return DataLoader(samples(self.validated), self.batch_size)


def reloading():
    return trainer(accelerator="cuda", devices=1, max_epochs=3, reload_dataloaders_every_n_epochs=1)


def tune(validated, mode):
    return Tuner(reloading()).scale_batch_size(Growing(validated), mode=mode)


def fit(validated, size):
    module = Growing(validated)
    module.batch_size = size
    reloading().fit(module)


@pytest.mark.slow
def test_a_loader_that_grows_with_the_epoch_is_reached_and_power_still_returns_a_power(gpu):
    size = gpu.run(MEMORY_MIB, tune, 2000, "power")
    assert size & (size - 1) == 0
    assert gpu.survives(MEMORY_MIB, fit, 2000, size)
    assert not gpu.survives(MEMORY_MIB, fit, 2000, 2 * size)


@pytest.mark.slow
def test_a_validation_pile_that_leaves_no_room_is_named(gpu):
    with pytest.raises(
        batchfit.DoesNotFitError, match=r"leaves room for no batch size.*in Growing\.scores.*off the device"
    ):
        gpu.run(MEMORY_MIB, tune, 200_000, "auto")


def scoring(seed, count, bytes_per_sample):
    options = partial(with_callback, Scores, bytes_per_sample)
    return replace(drawn_workload(seed, count, False), trainer_options=options)


def size_scoring(*arguments):
    return measure("batchfit auto", scoring(*arguments), {}).size


def fit_scoring(size, *arguments):
    full_run(scoring(*arguments), size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory_mib", "arguments", "failing"),
    [(2455, (4344, 2245, 228_216), 150), (3368, (5013, 328, 2_153_095), 23)],
    ids=["after a sanity check", "in the second epoch"],
)
def test_a_pile_that_cuts_up_the_cache_gets_a_size_that_lasts(emulated_gpu, memory_mib, arguments, failing):
    gpu = emulated_gpu
    size = gpu.run(memory_mib, size_scoring, *arguments)
    assert 0.8 * failing <= size < failing
    assert gpu.survives(memory_mib, fit_scoring, size, *arguments)
    assert not gpu.survives(memory_mib, fit_scoring, failing, *arguments)

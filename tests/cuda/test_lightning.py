"""The set-ups in which Lightning's own finder fails, each followed by a real two-epoch fit."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from batchfit.lightning import BatchSizeFinder, Tuner
from benchmarks import models
from benchmarks.data import Sequences, lengths, pad
from benchmarks.named import named_workloads
from benchmarks.runs import full_run, lightning_module, trainer_for
from benchmarks.workload import Workload
from tests.cuda.test_loops import with_one

NAMED = named_workloads()
LATE = Workload(
    "late",
    8192,
    partial(models.Tagger, 256, 4, 8000),
    Sequences(lengths(2000, 16, 48, 200) + lengths(400, 16, 48, seed=1)),
    collate=pad,
    shuffle=False,
)
WORKLOADS = [
    LATE,
    *(NAMED[name] for name in ("heavy-validation", "accumulation", "weight-averaging")),
    *(pytest.param(NAMED[name], marks=pytest.mark.slow) for name in ("unfreezing", "kernel-limit")),
]


def find_and_fit(workload):
    reserved = []

    class Finder(BatchSizeFinder):
        def scale_batch_size(self, trainer, pl_module):
            reserved.append(torch.cuda.memory_reserved())
            super().scale_batch_size(trainer, pl_module)
            reserved.append(torch.cuda.memory_reserved())

    finder = Finder(mode="binsearch", init_val=32, max_val=len(workload.dataset))
    trainer = trainer_for(workload, finder)
    trainer.fit(lightning_module(workload, 2))
    assert trainer.current_epoch == 2
    assert reserved[1] <= reserved[0]
    return finder.result


def tune_from(workload, size):
    tuner = Tuner(trainer_for(workload))
    return tuner.scale_batch_size(lightning_module(workload, 2), init_val=size, max_val=size)


def tune(workload, **options):
    return Tuner(trainer_for(workload)).scale_batch_size(lightning_module(workload, 2), mode="auto", **options)


def with_one_long(memory_mib, model, training, evaluation):
    data = {"dataset": Sequences(training), "val_dataset": Sequences(evaluation)}
    return Workload("", memory_mib, model, collate=pad, shuffle=False, trainer_options=dict, **data)


def test_a_long_sample_late_in_validation_is_sized_in_a_full_batch(gpu):
    model = partial(models.Tagger, 512, 4, 8000)
    workload = with_one_long(8192, model, [64] * 4000, with_one(3000, 64, 1024, 2899))
    size = gpu.run(8192, tune, workload, max_val=200_000)
    assert gpu.survives(8192, full_run, workload, size)
    in_full_batch = replace(workload, val_dataset=Sequences(with_one(3000, 64, 1024, 1500)))
    assert gpu.survives(8192, full_run, in_full_batch, size)
    assert not gpu.survives(8192, full_run, in_full_batch, int(size / 0.85) + 1)


@pytest.mark.parametrize(
    ("workload", "size"),
    [
        pytest.param(
            with_one_long(4096, partial(models.Tagger, 512, 4, 8000), with_one(2000, 128, 512, 522), [128] * 1000),
            26,
            id="the optimizer's state pins what the sanity check left",
        ),
        pytest.param(
            with_one_long(4096, partial(models.Tagger, 256, 2, 2000), with_one(3000, 64, 512, 2670), [64] * 200),
            109,
            id="gradients outlive the next forward pass",
        ),
    ],
)
@pytest.mark.slow(unless=["gradients outlive"])
def test_a_size_that_lightnings_own_loop_ends_in_its_second_epoch_is_refused(emulated_gpu, workload, size):
    assert emulated_gpu.survives(4096, full_run, replace(workload, epochs=1), size)
    assert not emulated_gpu.survives(4096, full_run, workload, size)
    found = emulated_gpu.run(4096, tune, workload, margin=0.02, max_val=size)
    assert 0.85 * (size - 1) <= found < size
    assert emulated_gpu.survives(4096, full_run, workload, found)


def test_a_size_that_fails_after_a_short_last_batch_opened_a_step_is_refused(emulated_gpu):
    workload = NAMED["accumulation"]
    assert not emulated_gpu.survives(workload.memory_mib, full_run, workload, 128)
    assert emulated_gpu.run(workload.memory_mib, tune_from, workload, 128) == 64


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
@pytest.mark.slow(unless=["accumulation", "heavy-validation"])
def test_the_fit_survives_at_85_percent_of_the_most(gpu, workload):
    workload = replace(workload, trainer_options=workload.trainer_options or dict)
    result = gpu.run(workload.memory_mib, find_and_fit, workload)
    assert result.validated
    assert all(trial.baseline_restored for trial in result.trials)
    assert not gpu.survives(workload.memory_mib, full_run, workload, math.floor(result.batch_size / 0.85) + 1)

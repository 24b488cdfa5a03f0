"""Estimates against PyTorch's own allocator and CUDA operators, on the emulated GPU."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import batchfit
from benchmarks import models
from benchmarks.data import Fixed, Sequences, lengths, pad
from benchmarks.runs import full_run
from benchmarks.workload import Workload


def lazy():
    return nn.Sequential(nn.LazyConv2d(64, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(50))


def transcribe(model, batch):
    scores = model(batch[0]).log_softmax(-1).transpose(0, 1)
    frames, letters = (torch.full(scores.shape[1:2], count) for count in (len(scores), batch[1].shape[1]))
    return nn.functional.ctc_loss(scores, batch[1], frames, letters)


SENTENCES = Sequences(lengths(400, 16, 64, outlier=200))
SPEECH = TensorDataset(torch.ones(32, 2000, 4), torch.ones(32, 300, dtype=torch.long))
WORKLOADS = [
    Workload("attention", 1024, partial(models.Tagger, 256, 2, 4000), SENTENCES, collate=pad, precision="bf16-mixed"),
    Workload("convolutions", 0, partial(models.convolutional, 32, 3), Fixed(32, 3, 96, 96), precision="16-mixed"),
    Workload("lazy", 0, lazy, Fixed(32, 3, 64, 64)),
    Workload("ctc", 0, partial(nn.Linear, 4, 30), SPEECH, step=transcribe),
]


def sized(find, workload, **options):
    return find(
        workload.model, workload.loader(1), workload.step, precision=workload.precision, progress=False, **options
    )


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_the_traced_peak_is_the_real_one(emulated_gpu, workload):
    size = {"min_size": 32, "max_size": 32}
    (traced,) = sized(batchfit.estimate_batch_size, workload, gpu="A100-80GB", **size).trials
    (real,) = emulated_gpu.run(8192, sized, batchfit.find_batch_size, workload, isolation="none", **size).trials
    assert traced.tensor_peak_bytes == pytest.approx(real.tensor_peak_bytes, rel=0.01)
    assert traced.peak_bytes == pytest.approx(real.peak_bytes, rel=0.03)


def test_the_estimated_size_survives_a_full_run_and_a_much_larger_one_does_not(emulated_gpu):
    workload = WORKLOADS[0]
    size = sized(batchfit.estimate_batch_size, workload, gpu=f"{workload.memory_mib}MiB").batch_size
    assert emulated_gpu.survives(workload.memory_mib, full_run, workload, size)
    assert not emulated_gpu.survives(workload.memory_mib, full_run, workload, int(1.5 * size))

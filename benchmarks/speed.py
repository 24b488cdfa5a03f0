"""A search's wall time beside that of Lightning's binsearch, on the CPU, where the arithmetic is real."""

import time
from dataclasses import asdict, replace
from functools import partial

import torch
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.data import Fixed, Sequences, lengths, pad
from benchmarks.finders import measure
from benchmarks.runs import lightning_module, set_up_process, trainer_for
from benchmarks.workload import Workload

SHORT_RUN_STEPS = 3


def workloads(seed):
    tokens = torch.randint(4000, (20_000, 64), generator=torch.Generator().manual_seed(seed))
    found = [
        Workload("mlp", 2048, partial(models.token_mlp, 32, 256, 8), Fixed(1500, 128, 32)),
        Workload("convolutional", 3072, partial(models.convolutional, 32, 6), Fixed(4000, 3, 64, 64)),
        Workload("transformer", 4096, partial(models.Tagger, 128, 2, 4000), TensorDataset(tokens, tokens)),
        Workload(
            "variable-length",
            3072,
            partial(models.Tagger, 128, 2, 4000),
            Sequences(lengths(4000, 8, 128, seed=seed)),
            collate=pad,
            val_dataset=Sequences(lengths(1000, 8, 128, seed=seed + 1)),
        ),
    ]
    # Both finders are Tuners, on the same module and Trainer.
    return [replace(workload, device="cpu", trainer_options=dict) for workload in found]


def compare(processes, workload, survives):
    ours, theirs = (processes.value(measure, name, workload, {}) for name in ("batchfit auto", "Lightning binsearch"))
    row = {"workload": workload.name, "batchfit": asdict(ours), "lightning": asdict(theirs)}
    return row | {"floor_seconds": processes.value(_short_run, workload, ours.size), "survived": survives(ours.size)}


def _short_run(workload, size):
    """The least that proves a size: a few steps and evaluation batches, in a process that has its imports."""
    started = time.monotonic()
    set_up_process(workload)
    limits = {"max_epochs": 1, "limit_train_batches": SHORT_RUN_STEPS, "num_sanity_val_steps": 0}
    limits |= {"limit_val_batches": SHORT_RUN_STEPS} if workload.val_dataset else {}
    trainer_for(replace(workload, trainer_options=lambda: limits)).fit(lightning_module(workload, size))
    return time.monotonic() - started

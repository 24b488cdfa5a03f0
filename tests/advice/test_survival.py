"""Advice on the GPU, judged by runs that know nothing of batchfit."""

import torch
from torch import nn

import batchfit
from benchmarks.advice_judge import run_as_printed
from benchmarks.data import Sequences, lengths, pad
from benchmarks.workload import Workload


def tagger():
    blocks = [nn.Sequential(nn.Linear(128, 4096), nn.GELU(), nn.Linear(4096, 128)) for _ in range(3)]
    return nn.Sequential(nn.Embedding(60_000, 128), *blocks, nn.Linear(128, 2000))


WORKLOAD = Workload("tagger", 1024, tagger, Sequences(lengths(600, 64, 64, outlier=96)), collate=pad)


def advise():
    torch.ones(1, device="cuda")  # from here on, this process's allocator takes no notice of the variable
    model = WORKLOAD.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    return batchfit.advise(model, WORKLOAD.loader(1), step=WORKLOAD.step, optimizer=optimizer, progress=False)


def test_each_option_survives_at_its_size_with_its_code_applied_as_printed(emulated_gpu):
    advice = emulated_gpu.run(WORKLOAD.memory_mib, advise)
    sizes = {option.changes: option.batch_size for option in advice.options}
    gaining = [
        "mixed precision",
        "activation checkpointing",
        "lean loop",
        "cutting the longest 1%",
        "lighter optimizer",
    ]
    assert all(sizes[name,] > advice.batch_size for name in gaining)
    assert sizes["fused optimizer",] >= advice.batch_size
    best = advice.options[0]
    assert len(best.changes) > 2
    assert best.batch_size > max(sizes[name,] for name in gaining)

    for option in advice.options:  # which shows the allocator that its trials really had
        assert ("expandable segments" in option.changes) == ("no model of expandable_segments" in str(option.warnings))
    assert sizes["expandable segments",]
    for option in advice.options:
        assert option.validated
        assert "Measured" in option.cost
        assert emulated_gpu.survives(WORKLOAD.memory_mib, run_as_printed, WORKLOAD, option.code, option.batch_size)
    # It is the code that makes those sizes fit.
    assert not emulated_gpu.survives(WORKLOAD.memory_mib, run_as_printed, WORKLOAD, "", best.batch_size)

"""The size that ``objective="throughput"`` returns, against a sweep over all sizes, on the CPU."""

import itertools
import math
import random
import time
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.data import Sequences, lengths, pad
from benchmarks.workload import MIB, Workload

SWEEP_RATIO = 1.2  # between its sizes
FINALISTS, FINAL_ROUNDS = 5, 9
SECONDS, LEAST_STEPS = 2.0, 3


def workloads(seed):
    chance, draw = random.Random(seed), torch.Generator().manual_seed(seed)

    def labelled(count, *shape):
        return TensorDataset(torch.randn(count, *shape, generator=draw), torch.randint(10, (count,), generator=draw))

    side, width = chance.choice([32, 40, 48]), chance.choice([768, 1024, 1280])
    texts = Sequences(lengths(20_000, 8, chance.choice([48, 64, 96]), seed=seed))
    found = [
        Workload("convolutional", 1792, partial(models.convolutional, 24, 4), labelled(8000, 3, side, side)),
        Workload("wide-mlp", 1280, partial(models.mlp, 128, width, 4), labelled(60_000, 128)),
        Workload("transformer", 2048, partial(models.Tagger, 128, 2, 4000), texts, collate=pad),
    ]
    return [replace(workload, device="cpu") for workload in found]


def compare(processes, workload):
    started = time.monotonic()
    size, largest, timed = processes.value(_search, workload)
    row = {"workload": workload.name, "size": size, "largest": largest, "sizes_timed": timed}
    row["seconds"] = time.monotonic() - started
    steps = range(int(math.log(largest / 2, SWEEP_RATIO)) + 1)
    sweep = {one: processes.value(_speed, workload, one) for one in {round(largest / SWEEP_RATIO**n) for n in steps}}
    # The best of many noisy figures is too high, so the leaders and the answer are timed anew, in turns.
    finalists = {*sorted(sweep, key=sweep.get)[-FINALISTS:], size}
    rounds = [{one: processes.value(_speed, workload, one) for one in finalists} for _ in range(FINAL_ROUNDS)]
    speeds = {one: median(speeds[one] for speeds in rounds) for one in finalists}
    best = max(speeds, key=speeds.get)
    shares = {"share": speeds[size] / speeds[best], "largest_share": sweep[largest] / speeds[best]}
    return row | {"best": best, "sweep": sorted(sweep.items()), "final": sorted(speeds.items())} | shares


def _search(workload):
    import batchfit

    result = batchfit.find_batch_size(
        workload.model(),
        workload.loader(2),
        step=workload.step,
        device="cpu",
        memory_limit=workload.memory_mib * MIB,
        objective="throughput",
        progress=False,
    )
    return result.batch_size, result.throughput[-1].batch_size, len(result.throughput)


def _speed(workload, size):
    """Samples a second in an ordinary loop, after a warm-up. Nothing here knows batchfit."""
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    batches = itertools.chain.from_iterable(workload.loader(size) for _ in itertools.count())

    def run(seconds, least_steps):
        started, samples = time.perf_counter(), 0
        for step, batch in enumerate(batches, 1):
            loss = workload.step(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            samples += len(batch[0])
            if step >= least_steps and (spent := time.perf_counter() - started) >= seconds:
                return samples / spent

    run(0.5, 2)
    return run(SECONDS, LEAST_STEPS)

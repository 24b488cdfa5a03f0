"""The size that ``objective="throughput"`` returns, against a sweep over all sizes, on the CPU."""

import contextlib
import itertools
import math
import random
import time
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev

import torch
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.data import Sequences, lengths, pad
from benchmarks.workload import MIB, Workload

SWEEP_RATIO = 1.2  # between its sizes
FINALISTS = 5
SWEEP_ROUNDS, FINAL_ROUNDS, TURN_SECONDS = 4, 50, 0.4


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
    sizes = {round(largest / SWEEP_RATIO**n) for n in steps}
    sweep = {one: fmean(speeds) for one, speeds in _in_turns(processes, workload, sizes, SWEEP_ROUNDS).items()}
    # The best of many noisy figures is too high, so the leaders and the answer are timed anew.
    final = _in_turns(processes, workload, {*sorted(sweep, key=sweep.get)[-FINALISTS:], size}, FINAL_ROUNDS)
    speeds = {one: fmean(final[one]) for one in final}
    best = max(speeds, key=speeds.get)
    differences = [(ours - theirs) / speeds[best] for ours, theirs in zip(final[size], final[best], strict=True)]
    return row | {
        "best": best,
        "share": speeds[size] / speeds[best],
        "share_error": stdev(differences) / math.sqrt(FINAL_ROUNDS),
        "largest_share": sweep[largest] / speeds[best],
        "sweep": sorted(sweep.items()),
        "final": sorted(speeds.items()),
    }


def _in_turns(processes, workload, sizes, rounds):
    """Each size trains in a process of its own. They take short turns, so that the machine's drift meets all alike."""
    with contextlib.ExitStack() as stack:
        turns = {size: stack.enter_context(processes.stepping(_speeds, workload, size)) for size in sizes}
        speeds, chance = {size: [] for size in sizes}, random.Random(0)
        for _ in range(rounds + 1):
            for size in chance.sample(sorted(sizes), len(sizes)):
                speeds[size].append(turns[size]())
    return {size: own[1:] for size, own in speeds.items()}  # the first turn warms up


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


def _speeds(workload, size):
    """Samples a second in each turn of an ordinary loop. Nothing here knows batchfit."""
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    batches = itertools.chain.from_iterable(workload.loader(size) for _ in itertools.count())
    while True:
        started, samples = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < TURN_SECONDS:
            batch = next(batches)
            loss = workload.step(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            samples += len(batch[0])
        yield samples / spent

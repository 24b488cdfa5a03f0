"""Long runs on the CPU, where glibc's heap goes on growing after a trial has ended."""

import random
from functools import partial

from torch import nn

from benchmarks import models
from benchmarks.data import Fixed, Sequences, lengths, log_normal_lengths, pad
from benchmarks.workload import Workload


def _stack(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    return nn.Sequential(nn.Embedding(2, width), *layers, nn.Linear(width, 2))


def workloads(seed):
    chance = random.Random(seed)
    width, depth = chance.choice((64, 96, 128)), chance.choice((2, 3, 4))
    count = chance.randrange(1500, 2500)
    tailed, even = log_normal_lengths(count, 256, seed), lengths(count, 8, 96, seed=seed)
    found = {
        "deep-mlp": (partial(models.token_mlp, 32, width, 12 * depth), Fixed(count, 128, 32), None),
        "convolutional": (partial(models.convolutional, width // 4, 3 * depth), Fixed(count, 3, 64, 64), None),
        "tailed-tagger": (partial(models.Tagger, width, depth, 500), Sequences(tailed), pad),
        "even-tagger": (partial(models.Tagger, width, depth, 500), Sequences(even), pad),
        "tailed-stack": (partial(_stack, 2 * width, 4 * depth), Sequences(tailed), pad),
        "recurrent": (partial(models.Recurrent, 2 * width, depth, 500), Sequences(tailed), pad),
    }
    return [
        Workload(name, 2048, model, dataset, collate=collate, epochs=3, device="cpu")
        for name, (model, dataset, collate) in found.items()
    ]

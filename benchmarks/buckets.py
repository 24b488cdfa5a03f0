"""A size for each length: six shuffled epochs, against the steps that one size needs."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils.data import DataLoader

import batchfit
from benchmarks import models
from benchmarks.data import Sequences, pad
from benchmarks.judge import Judge
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Bucketed(Workload):
    """Its size is a percentage of each range's own."""

    buckets: batchfit.Buckets | None = None

    def loader(self, size):
        ranges = [replace(one, batch_size=max(1, one.batch_size * size // 100)) for one in self.buckets.ranges]
        sampler = replace(self.buckets, ranges=ranges).batch_sampler(seed=torch.initial_seed())
        return DataLoader(self.dataset, batch_sampler=sampler, collate_fn=self.collate)

    def val_loader(self, size):
        return super().val_loader(self.buckets.val_batch_size)


def texts(count, seed, median=60, sigma=0.8, longest=1024):
    chance = random.Random(seed)
    return [max(2, min(longest, round(chance.lognormvariate(math.log(median), sigma)))) for _ in range(count)]


def translations(count, seed):
    sources, chance = texts(count, seed, 30, 0.7, 256), random.Random(seed)
    return Sequences(sources, [max(2, round(length * chance.lognormvariate(0, 0.3))) for length in sources])


def workloads(seed):
    tagger, translator = partial(models.Tagger, 384, 4, 16000), partial(models.Translator, 256, 2, 8000)
    pairs, held_out = translations(12_000, seed), translations(300, seed + 1)
    options = {"collate": pad, "epochs": 6}
    return [
        Workload("transformer", 8192, tagger, Sequences(texts(20_000, seed)), **options),
        Workload("translator", 4096, translator, pairs, val_dataset=held_out, precision="bf16-mixed", **options),
    ]


def search(workload, find=batchfit.find_bucket_sizes, **options):
    options |= {"val_data": workload.val_loader(2), "precision": workload.precision, "progress": False}
    return find(workload.model, workload.loader(2), workload.step, **options)


def measure(processes, workload):
    with processes.device_left_with(workload):
        buckets = processes.value(search, workload)
        one_size = processes.value(search, workload, batchfit.find_batch_size).batch_size
        judge = Judge(processes, Bucketed(**vars(workload), buckets=buckets))
        survived = judge.survives(100)
        return {
            "workload": workload.name,
            "ranges": len(buckets.ranges),
            "trials": len(buckets.trials),
            "validations": sum(trial.validation for trial in buckets.trials),
            "steps": len(buckets.batch_sampler()),
            "one_size_steps": math.ceil(len(workload.dataset) / one_size),
            "survived": survived,
            "survives_at_118_percent": survived and judge.survives(118),
        }

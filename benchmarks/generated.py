"""Seeded random models, data and budgets."""

import math
import random
from dataclasses import replace
from functools import partial

import torch

from benchmarks import models
from benchmarks.data import Fixed, Sequences, lengths, log_normal_lengths, pad
from benchmarks.judge import Judge
from benchmarks.workload import MIB, Workload

_OPTIMIZERS = [
    torch.optim.AdamW,
    partial(torch.optim.AdamW, fused=True),
    partial(torch.optim.Adam, foreach=False),
    partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    torch.optim.RMSprop,
]
_FAMILIES = ["mlp", "convolutional", "tagger", "translator"]
_KINDS = {"ordinary": 64, "lean": 20, "late step": 4, "late callback": 4, "pile": 4, "short schedule": 4}  # in 100
_BATCHES_IN_AN_EPOCH = 10


def generate(seed: int, processes, heavy_tails=False, kind=None) -> Workload:
    """The budget is drawn first, and the dataset then made long enough for an epoch of about ten batches."""
    kind = kind or random.Random(f"kind {seed}").choices(list(_KINDS), list(_KINDS.values()))[0]
    loop = "lean" if kind == "lean" else "ordinary"
    # Its validation set, too, fills both sizes.
    pilot = Judge(processes, replace(drawn_workload(seed, 192, heavy_tails), loop=loop, epochs=1))
    small, large = pilot.peak_bytes(16), pilot.peak_bytes(48)
    per_sample = max((large - small) / 32, MIB / 4)
    generator = random.Random(f"budget {seed}")
    memory = MIB * 2 ** generator.uniform(10, 13.5)
    memory = min(max(memory, small + 16 * per_sample), small + 1500 * per_sample + 256 * MIB)
    count = _BATCHES_IN_AN_EPOCH * math.ceil((memory - small) / per_sample + 16) + generator.randrange(16)
    workload = replace(drawn_workload(seed, count, heavy_tails), memory_mib=int(memory / MIB) + 400, loop=loop)
    return replace(_of_kind(workload, kind, per_sample, generator), name=f"{workload.name}, {kind}")


def _of_kind(workload, kind, bytes_per_sample, generator):
    from benchmarks import changes

    if kind == "late step":
        return replace(workload, step=changes.SecondPassAtTimes(generator.randint(7, 17)), changes=True)
    if kind == "short schedule":
        return replace(workload, one_cycle_steps=generator.randint(2, 4), trainer_options=dict)
    if kind in ("late callback", "pile"):
        callback, share = (changes.Scores, 0.02) if kind == "pile" else (changes.LatePreview, 0.8)
        options = partial(changes.with_callback, callback, int(share * bytes_per_sample * generator.uniform(0.5, 1.5)))
        return replace(workload, trainer_options=options, changes=True)
    return workload


def drawn_workload(seed: int, count: int, heavy_tails: bool) -> Workload:
    generator = random.Random(seed)
    family = generator.choice(_FAMILIES[2:] if heavy_tails else _FAMILIES)
    width, depth = generator.choice([128, 192, 256, 384, 512]), generator.randint(1, 4)
    vocabulary = generator.choice([100, 2000, 16000])
    options = {
        "optimizer": generator.choice(_OPTIMIZERS),
        "precision": generator.choice(["32-true", "32-true", "bf16-mixed", "16-mixed"]),
        "shuffle": generator.random() < 0.6 or heavy_tails,
    }

    def field(count):
        longest = generator.choice([32, 64, 128, 256])
        shortest = generator.choice([4, longest // 2, longest])
        outlier = generator.choice([None, None, 2 * longest, 4 * longest])
        if heavy_tails:
            return log_normal_lengths(count, outlier or longest, seed=generator.random())
        return lengths(count, shortest, longest, outlier, seed=generator.random())

    if family == "mlp":
        model = partial(models.token_mlp, 16, width * generator.choice([1, 2, 4]), 2 * depth)
        data = partial(lambda positions, count: Fixed(count, positions, 16), generator.choice([64, 200, 512]))
    elif family == "convolutional":
        model = partial(models.convolutional, width // 4, depth + 2)
        data = partial(lambda side, count: Fixed(count, 3, side, side), generator.choice([32, 56, 96]))
    else:
        fields = 1 if family == "tagger" else 2
        model = partial(models.Tagger if fields == 1 else models.Translator, width, depth // fields or 1, vocabulary)
        options["collate"] = pad

        def data(count):
            return Sequences(*(field(count) for _ in range(fields)))

    validates = generator.random() < 0.4
    dataset = data(count)
    return Workload(
        f"{seed}-{family}", 0, model, dataset, val_dataset=data(count // 4) if validates else None, **options
    )

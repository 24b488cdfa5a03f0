"""The Tuner on loaders that do not shuffle, with a few long samples anywhere, and little memory."""

import random
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch.utils.data import DataLoader

from benchmarks import finders, models
from benchmarks.data import Sequences, lengths, pad
from benchmarks.judge import Judge
from benchmarks.workload import MIB, Workload

_OPTIMIZERS = [torch.optim.AdamW, partial(torch.optim.AdamW, fused=True), partial(torch.optim.SGD, momentum=0.9)]
_PILOT_SIZES = 8, 24
_CONTEXT_MIB = 400


def generate(seed, processes):
    """The budget is drawn first, and the data then made long enough for 5 to 25 batches."""
    generator = random.Random(f"budget {seed}")
    pilot = Judge(processes, replace(_with_full_batches(_drawn(seed, 96)), epochs=1))
    small, large = map(pilot.peak_bytes, _PILOT_SIZES)
    per_sample = max((large - small) / (_PILOT_SIZES[1] - _PILOT_SIZES[0]), MIB)
    size = min(2 ** generator.uniform(4.5, 8), 8000 * MIB / per_sample)
    memory = small + (size - _PILOT_SIZES[0]) * per_sample
    workload = _drawn(seed, int(size * generator.uniform(5, 25)))
    return replace(workload, memory_mib=int(memory / MIB) + _CONTEXT_MIB)


def measure(processes, workload, mode):
    with processes.device_left_with(workload):
        answer = processes.value(finders.measure, f"batchfit {mode}", workload, {})
        if answer.size is None:
            raise RuntimeError(f"{workload.name} got no size: {answer.error}")
        survived = Judge(processes, workload).survives(answer.size)
        survived_shifted = Judge(processes, _without_first_rows(workload)).survives(answer.size)
        maximum = Judge(processes, _with_full_batches(workload)).true_maximum(answer.size, precision=0.02)
    row = {"workload": workload.name, "mode": mode, "memory_mib": workload.memory_mib, "maximum": maximum}
    return row | {"survived": survived, "survived_shifted": survived_shifted} | asdict(answer)


def _drawn(seed, count):
    generator = random.Random(seed)
    family = generator.choice(["tagger", "tagger", "translator"])
    fields = 1 if family == "tagger" else 2
    width, depth = generator.choice([128, 256, 384, 512]), generator.randint(1, 4)
    vocabulary = generator.choice([100, 2000, 8000, 16000])
    accumulation = generator.choice([1, 1, 1, 2])
    usual = generator.choice([32, 64, 128])
    shortest = generator.choice([4, usual // 2, usual, usual])
    counts = count, max(8, int(count * generator.uniform(0.2, 0.8)))
    parts = [[lengths(own, shortest, usual, seed=generator.random()) for _ in range(fields)] for own in counts]
    for _ in range(generator.randint(1, 3)):
        column = generator.choice(generator.choice(parts))
        # Both ends are where a search can go wrong, so they come up more often than by chance.
        place = generator.choice([generator.random(), generator.random(), 0.03 * generator.random(), 0.97, 0.9999])
        column[int(place * len(column))] = int(usual * generator.uniform(2, 10))
    return Workload(
        f"{seed}-{family}",
        0,
        partial(models.Tagger if fields == 1 else models.Translator, width, depth // fields or 1, vocabulary),
        Sequences(*parts[0]),
        val_dataset=Sequences(*parts[1]),
        collate=pad,
        optimizer=generator.choice(_OPTIMIZERS),
        precision=generator.choice(["32-true", "32-true", "bf16-mixed", "16-mixed"]),
        shuffle=False,
        epochs=3,
        trainer_options=partial(dict, accumulate_grad_batches=accumulation),
    )


def _without_first_rows(workload):
    def shortened(dataset):
        return Sequences(*(field[max(1, len(dataset) // 100) :] for field in dataset.lengths))

    return replace(workload, dataset=shortened(workload.dataset), val_dataset=shortened(workload.val_dataset))


def _with_full_batches(workload):
    return _Lengthened(**vars(workload))


@dataclass(frozen=True)
class _Lengthened(Workload):
    """One more batch of usual samples follows the data, so that none of its own is in the short last batch."""

    def loader(self, size):
        return self._lengthened(self.dataset, size)

    def val_loader(self, size):
        return self._lengthened(self.val_dataset, size)

    def _lengthened(self, dataset, size):
        fields = ([*field, *[sorted(field)[len(field) // 2]] * size] for field in dataset.lengths)
        return DataLoader(Sequences(*fields), size, collate_fn=self.collate)

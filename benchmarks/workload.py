"""A benchmark workload: a model, its data and how it is trained. Nothing here knows batchfit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

MIB = 1 << 20


def classify(model, batch):
    *inputs, labels = batch
    return functional.cross_entropy(model(*inputs).flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    name: str
    memory_mib: int | None  # free for the run, its context included; on the CPU, the process's limit; None for all
    model: Callable[[], torch.nn.Module]
    dataset: Dataset
    step: Callable[[Any, Any], torch.Tensor] = classify
    collate: Callable | None = None
    val_dataset: Dataset | None = None
    optimizer: Callable = torch.optim.AdamW
    precision: str = "32-true"
    shuffle: bool = True
    loop: str = "ordinary"  # or "lean"
    one_cycle_steps: int | None = None  # a Lightning fit has that many, under a schedule that allows no more
    changes: bool = False  # as it goes, so that its first steps do not stand for it
    epochs: int = 2
    shuffles: int = 1  # how many differently seeded runs a size must survive
    device: str = "cuda"
    cudnn_benchmark: bool = False
    trainer_options: Callable[[], dict] | None = None  # set when the real run is a Lightning fit

    def loader(self, size):
        return DataLoader(self.dataset, size, shuffle=self.shuffle, collate_fn=self.collate)

    def val_loader(self, size):
        return None if self.val_dataset is None else DataLoader(self.val_dataset, size, collate_fn=self.collate)

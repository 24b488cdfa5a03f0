"""Ways in which a run changes as it goes."""

from dataclasses import dataclass

import lightning
import torch

from benchmarks.workload import classify


@dataclass
class SecondPassAtTimes:
    """A step that adds a regulariser now and then."""

    every: int
    steps: int = 0

    def __call__(self, model, batch):
        self.steps += model.training
        loss = classify(model, batch)
        if model.training and self.steps % self.every == 0:
            loss = loss + classify(model, batch)
        return loss


class LatePreview(lightning.Callback):
    """From the second epoch on, it renders each epoch's third batch."""

    def __init__(self, bytes_per_sample):
        self.bytes_per_sample = bytes_per_sample

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.current_epoch >= 1 and index == 2:
            torch.empty(len(batch[0]), self.bytes_per_sample, dtype=torch.uint8, device=module.device).clone()


class Scores(lightning.Callback):
    """A metric that keeps something of every sample, and joins it at the epoch's end."""

    def __init__(self, bytes_per_sample):
        self.bytes_per_sample, self.kept = bytes_per_sample, []

    def on_train_batch_end(self, trainer, module, outputs, batch, _):
        self.kept.append(torch.empty(len(batch[0]), self.bytes_per_sample, dtype=torch.uint8, device=module.device))

    def on_train_epoch_end(self, trainer, module):
        torch.cat(self.kept)
        self.kept.clear()


def with_callback(kind, bytes_per_sample):
    return {"callbacks": [kind(bytes_per_sample)]}

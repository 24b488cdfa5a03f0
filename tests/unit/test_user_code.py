"""The signs that a run changes as it goes."""

import itertools
import random
from types import SimpleNamespace

import lightning
import pytest
import torch
from torch import nn
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from batchfit.trial.user_code import Counts, UserCode


class Steady(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.epochs = nn.Linear(2, 2), 3

    def training_step(self, batch, batch_idx):
        parts = []
        parts.append(self.net(batch) + torch.randn(2))
        self.log("loss", parts[0].sum())
        return parts[0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1 / self.trainer.max_epochs)


class ByIndex(Steady):
    def validation_step(self, batch, number):
        return self.net(batch) if number == 0 else None


class WarmsUp(Steady):
    def forward(self, batch):
        return self.net(batch[: self.trainer.global_step])


class Samples(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        module(torch.zeros(2))


def by_chance_step(model, batch):
    return model(batch) if random.random() < 0.01 else batch


def helper(module):
    return module.current_epoch


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        (Steady(), ""),
        (nn.Transformer(8, 2, 1, 1, batch_first=True), ""),
        (lambda model, batch: model(batch).sum(), ""),
        (ByIndex(), "validation_step reads number"),
        (nn.Sequential(WarmsUp()), "forward reads global_step"),
        (Samples(), "on_train_epoch_end runs between or after the steps"),
        (by_chance_step, "by_chance_step reads random"),
        (lambda model, batch: helper(model), "helper reads current_epoch"),
    ],
)
def test_code_that_reads_the_runs_clock_is_told_from_code_that_does_not(root, reason):
    assert UserCode([root]).change() == reason


def test_a_round_number_in_the_code_lengthens_the_run_that_is_followed():
    interval = 2500
    assert UserCode([lambda step: step % interval]).steps_to_see() > 2500
    assert 1000 < UserCode([lambda step: step % 4096]).steps_to_see() < 1100


def closure_counter():
    calls = 0

    def step():
        nonlocal calls
        calls += 1

    return step


def updating(metric):
    return lambda: metric.update(torch.rand(4), torch.ones(4, dtype=torch.long))


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        (closure_counter(), True),
        ((lambda counter: lambda: next(counter))(itertools.count()), True),
        ((lambda state: lambda: setattr(state, "n", state.n + 1))(SimpleNamespace(n=0)), True),
        ((lambda timer: lambda: vars(timer).update(n=vars(timer).get("n", 0) + 1))(lightning.Callback()), False),
        (updating(BinaryAUROC()), True),
        (updating(BinaryAccuracy()), False),
        ((lambda cache: lambda: cache.setdefault("made once", 1))({}), False),
    ],
)
def test_counters_and_piles_show_within_three_steps(step, changes):
    counts = Counts()
    counts.include(step)
    for _ in range(3):
        counts.look()
        step()
    counts.close()
    assert counts.keep_changing() == changes

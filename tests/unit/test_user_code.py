"""The signs that a run changes as it goes."""

import itertools
import random
import sys
import time
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from batchfit.trial.signs import Signs
from batchfit.trial.user_code import UserCode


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


def named_like_a_clock(model, batch, epoch=3, global_step=4):
    return model(batch) * epoch * global_step * model.warmup_epoch * model.epoch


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
        (named_like_a_clock, ""),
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
    assert sign_of(step) == ("its code counts steps, or keeps something from each" if changes else "")


def sign_of(step, fetch=lambda: None):
    signs = Signs()
    signs.include(step)
    for number in range(3):
        fetch()
        signs.begin_turn(traces=number == 1)
        step()
        signs.end_turn()
    signs.close()
    return signs.reason


def moving(change):
    state = SimpleNamespace(share=0.5)
    return lambda: setattr(state, "share", change(state.share))


@pytest.mark.parametrize(
    ("change", "is_schedule"), [(lambda x: x + 1e-4, True), (lambda x: x * 0.999, True), (lambda x: x**2, False)]
)
def test_a_fraction_that_follows_a_schedule_is_told_from_one_that_is_only_logged(change, is_schedule):
    assert sign_of(moving(change)) == ("its code moves a number with each step" if is_schedule else "")


@pytest.mark.parametrize(
    "draw", [random.getrandbits, np.random.exponential, random.Random().getrandbits, np.random.default_rng().poisson]
)
def test_a_steps_draws_count_under_any_name_and_the_datas_do_not(draw):
    assert sign_of(lambda: draw(8)) == "its steps draw random numbers on the host"
    assert sign_of(lambda: draw, fetch=lambda: draw(8)) == ""


NET = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
X = torch.ones(4, 2)
OPTIONS = SimpleNamespace(twice=False)


def once_the_loss_is_low():
    loss = NET(X).square().mean()
    if loss < -1:
        loss = loss + NET(X).mean()


def level(loss):
    return float(loss.detach())


def through_a_helper_and_a_variable():
    low = level(NET(X).square().mean()) < -1
    return NET(X.repeat(4 if low else 1, 1))


def by_the_time_of_day():
    if time.time() < 0:
        NET(X)


def by_an_iterator(numbers=iter(range(1, 1000))):  # noqa: B008
    if next(numbers) % 500 == 0:
        NET(X)


def at_a_drawn_scale():
    scale = torch.randint(1, 4, ())
    NET(X.repeat(int(scale), 1))


def by_options_and_shapes(mask=None):
    output = NET(X + torch.randn(2))
    logged = output.mean().item()
    if mask is not None or OPTIONS.twice or len(X) > 8 or output.dim() == 3:
        output = NET(output)
    return output, logged


def trimming_its_padding():
    longest = (X != 0).sum(0).max()
    return NET(X[:longest])


def with_checks_that_only_stop():
    loss = NET(X).mean()
    if not torch.isfinite(loss):
        raise ValueError(f"the loss is {loss.item()}")
    if loss.isnan():
        print("skipped")
        return None
    if X.any():
        loss = loss + NET(X).mean()
    return loss


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (once_the_loss_is_low, "the branch at test_user_code.py:{2} rests"),
        (through_a_helper_and_a_variable, "the branch at test_user_code.py:{2} rests"),
        (by_the_time_of_day, "the branch at test_user_code.py:{1} rests"),
        (by_an_iterator, "the branch at test_user_code.py:{1} rests"),
        (at_a_drawn_scale, "a step reads a random draw at test_user_code.py:{2}"),
        (trimming_its_padding, "a step cuts a tensor to a length that it reads, at test_user_code.py:{2}"),
        (by_options_and_shapes, ""),
        (with_checks_that_only_stop, ""),
    ],
)
def test_a_branch_that_may_yet_be_taken_is_told_from_a_settled_one(step, reason):
    before = sys.gettrace(), dict(vars(torch.Tensor))
    first = step.__code__.co_firstlineno
    assert sign_of(step).partition(" on something")[0] == reason.format(first, first + 1, first + 2)
    assert (sys.gettrace(), dict(vars(torch.Tensor))) == before

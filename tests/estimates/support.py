import inspect

import torch
from torch import nn
from torch.utils.data import TensorDataset

import batchfit

MIB = 1 << 20


def wide():
    return nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Linear(4096, 4))


def tokens(count=64):
    """Under ``wide``, a sample's activations take 4 MiB."""
    return TensorDataset(torch.ones(1, 256, 4).expand(count, 256, 4))


def mean(model, batch):
    return model(batch[0]).mean()


def estimate(step=mean, model=wide, data=None, **options):
    options = {"gpu": "A100-80GB", "progress": False, **options}
    return batchfit.estimate_batch_size(model, tokens() if data is None else data, step, **options)


def at_eight(*arguments, **options):
    return estimate(*arguments, min_size=8, max_size=8, **options)


def tensor_peak(result):
    return result.trials[0].tensor_peak_bytes


def line_of(function, text):
    """As a result names it."""
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(i for i, line in enumerate(lines) if text in line)} "

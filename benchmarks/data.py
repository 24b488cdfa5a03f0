"""Synthetic datasets, made as they are read."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class Fixed(Dataset):
    """Samples of one shape, with a class label."""

    def __init__(self, count, *shape, dtype=torch.float32):
        self.count, self.sample = count, torch.ones(shape, dtype=dtype)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample, index % 2


class Sequences(Dataset):
    """Token sequences: each argument gives one field's lengths."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths[0])

    def __getitem__(self, index):
        return tuple(torch.ones(field[index], dtype=torch.long) for field in self.lengths)


def lengths(count, shortest, longest, outlier=None, seed=0):
    """Uniform lengths, with the outlier, if any, at a random place in the last tenth."""
    generator = random.Random(seed)
    found = [generator.randint(shortest, longest) for _ in range(count)]
    if outlier:
        found[-generator.randint(2, max(2, count // 10))] = outlier
    return found


def log_normal_lengths(count, longest, seed=0):
    """A heavy tail, as in real text."""
    generator = random.Random(seed)
    drawn = [generator.lognormvariate(0, 0.5) for _ in range(count)]
    scale = longest / max(drawn)
    return [max(2, round(value * scale)) for value in drawn]


def pad(samples):
    """Each field padded to its longest; the last one again as the labels."""
    fields = [pad_sequence(field, batch_first=True) for field in zip(*samples, strict=True)]
    return (*fields, fields[-1].clone())

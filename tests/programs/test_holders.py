"""Naming what holds a pile reads every list of the process."""

from collections import UserDict, deque

import pytest
import torch

from batchfit.programs.inside.holders import largest_holder


class Metric:
    def __init__(self, preds):
        self.preds = preds


@pytest.mark.parametrize("kind", [list, deque])
@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: (1, [one]), lambda one: {"logits": one}])
def test_the_largest_pile_is_named_by_its_owner(kind, wrap):
    large = torch.empty(1 << 40, device="meta")
    metric = Metric(kind(wrap(large) for _ in range(5)))
    assert largest_holder("meta") == f"{type(metric).__name__}.preds"


class Busy(UserDict):
    """As a queue's state is, while a loader's thread works."""

    def __getitem__(self, key):
        self.data[len(self.data)] = None


def test_other_objects_are_left_alone():
    busy = Busy(first=None)
    metric = Metric([(busy,)] * 5)
    assert largest_holder("xpu") == ""
    assert list(metric.preds[0][0].data) == ["first"]

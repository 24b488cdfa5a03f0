"""Tell whether a loader stacks samples of one shape, so that the rest of its data can hold no larger one."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, default_collate

from batchfit.data import batches, loaders
from batchfit.data.loaders import Collate
from batchfit.data.numpy_if_present import NumpyArray, numpy

NAME_SHARE = 0.01  # of a sample's weight, at most, for a text in it to be a name
_MOST_LEAVES = 16  # each takes several calls of the collate function

_Axes = list[tuple[object, int]]  # leaves of a sample, each with one of its axes


def stacks_one_shape(loader: DataLoader, sample: object, collates_at_random: bool = False) -> bool:
    """True only if a sample of another shape would be refused beside this one."""
    sampler = loaders.unwrapped(loader.batch_sampler)
    # A batch sampler of the user's may sort samples by shape, and a batch of one has nothing to agree with.
    if type(sampler) is not BatchSampler or sampler.batch_size < 2:
        return False
    weight = batches.extents(sample)[1]
    leaves = [leaf for _, leaf in batches.leaves(sample) if batches.shape_of(leaf) and not _is_name(leaf, weight)]
    if loader.collate_fn is default_collate:
        return not any(isinstance(leaf, (str, bytes)) for leaf in leaves)  # it leaves texts as they are
    try:
        return len(leaves) <= _MOST_LEAVES and _refuses_others(loader.collate_fn, sample, leaves, collates_at_random)
    except Exception:  # a sample that cannot be copied or grown shows nothing
        return False


def _is_name(leaf: object, sample_weight: int) -> bool:
    """A path or an id beside large tensors, rather than a text that the step may tokenize."""
    return isinstance(leaf, str) and len(leaf.split()) <= 1 and len(leaf) <= NAME_SHARE * sample_weight


def _refuses_others(collate_fn: Collate, sample: object, leaves: list[object], collates_at_random: bool) -> bool:
    def weight_of(*samples: object) -> int | None:
        copies = [copy.deepcopy(one) for one in samples]
        try:
            return batches.extents(collate_fn(copies))[1]
        except Exception:
            return None

    whole = weight_of(sample, sample)
    used = [leaf for leaf in leaves if weight_of(*[_replaced(sample, {id(leaf): None})] * 2) != whole]
    if not used or whole is None:
        return False
    # One that stacks and then trims the padding has shapes that depend on values.
    if not collates_at_random and whole < 2 * sum(batches.extents(leaf)[1] for leaf in used):
        return False
    shown: set[int] = set()
    for axes in _ways_to_grow(used):
        grown = _grown(sample, axes)
        if weight_of(sample, grown) is not None or weight_of(grown, sample) is not None:
            return False
        if weight_of(grown, grown) is not None:  # else the grown sample may only be invalid
            shown.update(id(leaf) for leaf, _ in axes)
    return all(id(leaf) in shown for leaf in used)


def _ways_to_grow(leaves: list[object]) -> Iterator[_Axes]:
    """Each axis alone, and those together that may have to agree, as tokens and their labels do."""
    lengths = [(leaf, axis, length) for leaf in leaves for axis, length in enumerate(batches.shape_of(leaf))]
    for leaf, axis, _ in lengths:
        yield [(leaf, axis)]
    for shared in {length for _, _, length in lengths}:
        yield [(leaf, axis) for leaf, axis, length in lengths if length == shared]
    yield [(leaf, 0) for leaf in leaves]
    yield [(leaf, len(batches.shape_of(leaf)) - 1) for leaf in leaves]


def _grown(sample: object, axes: _Axes) -> object:
    grown: dict[int, object] = {}
    for leaf, axis in axes:
        grown[id(leaf)] = _doubled(grown.get(id(leaf), leaf), axis)
    return _replaced(sample, grown)


def _doubled(leaf: Any, axis: int) -> object:
    if isinstance(leaf, torch.Tensor):
        return torch.cat([leaf, leaf], axis)
    if numpy and isinstance(leaf, NumpyArray):
        return numpy.concatenate([leaf, leaf], axis)
    return leaf + leaf


def _replaced(value: object, by_id: dict[int, object]) -> object:
    if id(value) in by_id:
        return by_id[id(value)]
    if not any(id(leaf) in by_id for _, leaf in batches.leaves(value)):
        return value
    return batches.map_children(lambda item: _replaced(item, by_id), value)

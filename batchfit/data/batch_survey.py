"""Look through ready-made batches that can be read only once, and keep the heaviest."""

from __future__ import annotations

import contextlib
import copy
from typing import NamedTuple

import torch

from batchfit.data import batches
from batchfit.data.splitting import filled

_KEPT_BATCHES = 32  # ordinary ones, to stand in for those that the survey has used up
_MOST_SHARES = 256


class KeptBatch(NamedTuple):
    """On the host, so that it takes none of the device's memory."""

    batch: object
    device: torch.device | None

    @classmethod
    def of(cls, batch: object) -> KeptBatch:
        device = next((tensor.device for tensor in batches.tensors(batch) if not tensor.is_cpu), None)
        return cls(batches.move(batch, torch.device("cpu")) if device else copy.copy(batch), device)

    def served(self) -> object:
        """A copy, since a program may take fields out of its batch."""
        return batches.move(self.batch, self.device) if self.device else copy.copy(self.batch)


class BatchSurvey:
    def __init__(self, size: int) -> None:
        self.weights: list[int] = []
        self.ordinary: list[KeptBatch] = []
        self.size_axis: batches.Axis | None = None  # where a batch shows its size; a packed one does not
        self.is_alike = True
        self._size = size
        self._heaviest: dict[batches.Axis, tuple[int, KeptBatch]] = {}

    def add(self, batch: object) -> bool:
        """Whether all have been alike."""
        size = self._size
        lengths, weight = batches.extents(batch)
        if not self.weights:
            self.size_axis = next((axis for axis, length in lengths.items() if axis[1] >= 0 and length == size), None)
        if self.size_axis and 0 < (count := lengths.get(self.size_axis, size)) < size:
            with contextlib.suppress(Exception):  # in another epoch, its samples may be in a full batch
                batch = filled(batch, count, size, self.size_axis[1])
            lengths, weight = batches.extents(batch)
        self.weights.append(weight)
        self.is_alike &= weight == self.weights[0]
        if len(self.ordinary) < _KEPT_BATCHES:
            self.ordinary.append(KeptBatch.of(batch))
        totals = batches.measures(lengths, weight, has_fixed_size=self.size_axis is not None)
        if records := [axis for axis, length in totals.items() if length > self._heaviest.get(axis, (0,))[0]]:
            kept = KeptBatch.of(batch)
            self._heaviest |= {axis: (totals[axis], kept) for axis in records}
        return self.is_alike

    def shares(self) -> tuple[float, ...]:
        """Evenly spread through the batches' weights, against the heaviest."""
        descending = sorted(self.weights, reverse=True)
        return tuple(weight / descending[0] for weight in descending[:: 1 + len(descending) // _MOST_SHARES])

    def worst(self) -> list[KeptBatch]:
        """The largest of each field; none if all are alike."""
        distinct = {id(kept): kept for _, kept in self._heaviest.values()}
        return [] if self.is_alike else list(distinct.values())

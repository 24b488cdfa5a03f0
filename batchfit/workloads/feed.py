"""The batches of one trial: ordinary ones from the loader, and the worst that its data can make."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from batchfit.meter import Meter
from batchfit.workloads import batches, loaders
from batchfit.workloads.heaviest import Kept, heaviest_total, shielded
from batchfit.workloads.scan import Scan

_RANDOM_COLLATE_DRAWS = 64
_RANDOM_COLLATE_SECONDS = 5.0


class ShortBatchError(Exception):
    """The data cannot fill a batch of the size asked for."""

    def __init__(self, available: int) -> None:
        super().__init__(f"the data fills batches of at most {available}")
        self.available = available


class Feed:
    """With ``must_fill``, only full batches are served. Otherwise a short loader serves what it has."""

    def __init__(self, loader: Any, scan: Scan, size: int, meter: Meter, must_fill: bool = True) -> None:
        self.loader, self.scan, self.meter, self.must_fill = loader, scan, meter, must_fill
        self.size = loaders.batch_size_of(loader) or size
        if must_fill and scan.size_axis is not None:
            self.size = size
        self.worst: list[Callable[[], Any]] = self._worst()
        self._ordinary = self._full_batches()

    def ordinary(self) -> Any:
        return next(self._ordinary)

    def heavy(self, turn: int) -> Any:
        return self.worst[turn % len(self.worst)]() if self.worst else self.ordinary()

    @property
    def evaluation_length(self) -> int:
        return len(self.worst) + 2 if self.worst else 1

    def evaluation_batches(self, count: int | None = None) -> Iterator[Any]:
        """A short validation pass: the worst batches between ordinary ones. Empty data gives none."""
        with contextlib.suppress(StopIteration):
            for turn in range(count or self.evaluation_length):
                self.meter.start_step("validation")
                self.meter.samples += self.size
                yield self.heavy(turn - 1) if 0 < turn <= len(self.worst) else self.ordinary()

    def _full_batches(self) -> Iterator[Any]:
        while True:
            largest, served = 0, False
            for count, batch in self._counted():
                largest = max(largest, count)
                if count >= self.size or not self.must_fill:
                    served = True
                    yield batch
            if not served:
                if not self.must_fill:
                    return
                raise ShortBatchError(largest or min(self.scan.length or self.size // 2, self.size - 1))

    def _counted(self) -> Iterator[tuple[int, Any]]:
        loader = self.loader
        if loaders.is_plain(loader):
            yield from loaders.altered(loader, collate_fn=partial(_with_count, loader.collate_fn))
        elif self.scan.size_axis is not None:
            yield from ((batches.extents(batch)[0].get(self.scan.size_axis, 0), batch) for batch in loader)
        else:
            # The size does not show in a batch. It is full if the loader knows its size, or another one follows it.
            iterator = iter(loader)
            first = list(itertools.islice(iterator, 2))
            is_full = len(first) == 2 or (self.scan.length or 0) >= self.size
            while first:
                yield (self.size if is_full else 0), first.pop(0)
            yield from ((self.size, batch) for batch in iterator)

    def _worst(self) -> list[Callable[[], Any]]:
        scan = self.scan
        if scan.heaviest is None:
            return [partial(_same, batch) for batch in self._heaviest_batches()]
        if not len(scan.weights):
            return []
        size = self.size
        if not loaders.is_resizable(self.loader):
            return [partial(self._collate_keys, keys) for keys in self._heaviest_index_batches()]
        if scan.length is not None:
            size = min(size, scan.length)
        groups = scan.heaviest.worst_batches(size, heaviest_total(scan.weights, size, scan.order))
        return [partial(self._collate, group) for group in groups]

    def _collate(self, group: list[Kept]) -> Any:
        distinct = {id(kept): kept for kept in group}
        samples = {key: kept.load(self.loader.dataset) for key, kept in distinct.items()}

        def draw() -> Any:
            # A collate function may change its samples, and one stands for many.
            copies = [(copy.deepcopy if kept.pickled else shielded)(samples[id(kept)]) for kept in group]
            return loaders.collate(self.loader, copies)

        batch = draw()
        deadline = time.monotonic() + _RANDOM_COLLATE_SECONDS
        for _ in range(_RANDOM_COLLATE_DRAWS if self.scan.random_collate else 0):
            batch = max(batch, draw(), key=lambda candidate: batches.extents(candidate)[1])
            if time.monotonic() > deadline:
                break
        return batch

    def _heaviest_index_batches(self) -> list[list[Any]]:
        """A custom batch sampler decides how many samples meet, and which, so only its own batches are real."""
        assert self.scan.heaviest is not None
        weights = self.scan.weights
        champions = {kept.key for kept in self.scan.heaviest.distinct_champions()}
        by_index = self.scan.complete and len(weights) >= (self.scan.length or 0) > 0
        best: dict[Any, tuple[float, list[Any]]] = {}
        for keys in itertools.islice(self.loader.batch_sampler, 1_000_000):
            keys = list(keys)
            scores: dict[Any, float] = dict.fromkeys(champions.intersection(keys), float(len(keys)))
            if by_index and isinstance(keys[0], int):
                scores |= {"packed": float(weights[keys].sum()), "padded": float(weights[keys].max()) * len(keys)}
            best |= {name: (score, keys) for name, score in scores.items() if score > best.get(name, (-1.0,))[0]}
        return list({id(keys): keys for _, keys in best.values()}.values())

    def _collate_keys(self, keys: list[Any]) -> Any:
        return loaders.collate(self.loader, [self.loader.dataset[key] for key in keys])

    def _heaviest_batches(self) -> list[Any]:
        """For a loader that hides its samples: look through its batches, and keep the largest of each field."""
        deadline = time.monotonic() + self.scan.seconds
        best: dict[Any, tuple[int, Any]] = {}
        first: dict[Any, int] | None = None
        for batch in self.loader:
            lengths, weight = batches.extents(batch)
            lengths = {axis: length for axis, length in lengths.items() if axis[1] < 0} | {batches.WHOLE: weight}
            first = first or lengths
            best |= {axis: (length, batch) for axis, length in lengths.items() if length > best.get(axis, (-1,))[0]}
            if time.monotonic() > deadline:
                self.meter.warn(
                    "The scan of the loader's batches was partial. If later ones can be larger, the size may not "
                    "survive them; raise scan_seconds, or return a DataLoader so that single samples can be scanned."
                )
                break
        heavier = [batch for axis, (length, batch) in best.items() if first and length > first.get(axis, 0)]
        return list({id(batch): batch for batch in heavier}.values())


def _with_count(collate_fn: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[int, Any]:
    return len(samples), collate_fn(samples)


def _same(batch: Any) -> Any:
    return batch

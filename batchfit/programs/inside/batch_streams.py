"""Generators and lists of batches. They are read to their end once, and from then on are served as a loader is."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from batchfit.core.extremes import Tail
from batchfit.data import batches
from batchfit.data.splitting import filled
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.source_lines import never_returns
from batchfit.recording.loops import Loop, Pass

_LEAST_LISTED = 64  # a shorter list is more likely one of stages or tasks, and is soon run through
_KEPT_BATCHES = 32  # ordinary ones, for the pass whose generator the scan has used up
_ENDLESS_DRAWS = 5000  # of a generator with no end, whose tail is extrapolated
_LONG_RUN = 1_000_000  # batches, where the run's length is not known
_UNREAD = (
    "The batches at {where} were not read to their end in {seconds:g} s; later ones may be larger. Raise scan_seconds."
)


class _Kept(NamedTuple):
    """On the host, so that it takes none of the device's memory."""

    batch: object
    device: torch.device | None

    @classmethod
    def of(cls, batch: object) -> _Kept:
        device = next((tensor.device for tensor in batches.tensors(batch) if not tensor.is_cpu), None)
        return cls(batches.move(batch, torch.device("cpu")) if device else batch, device)

    def served(self) -> object:
        return batches.move(self.batch, self.device) if self.device else copy.copy(self.batch)


class BatchStreams:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._steering = loaders.steering
        self._recording = loaders.steering.recording
        self._worst: dict[str, list[_Kept]] = {}
        self._lengths: dict[str, int] = {}

    def stand_in(self, value: Any, where: str) -> object:
        if inspect.isgenerator(value):
            return self._go_through(value, where, None)
        if type(value) is list and len(value) >= _LEAST_LISTED and batches.tensors(value[0]):
            return _Listed(value, lambda: self._go_through(iter(value), where, len(value)))
        return value

    def _go_through(self, items: Iterator[object], where: str, length: int | None) -> Iterator[object]:
        steering = self._steering
        course = self._recording.course
        before = self._recording.work, course.loader, course.loader and course.loader.index
        with steering.standing_by():
            first = list(itertools.islice(items, 1))
        # One that runs a model or takes from a loader is a part of the loop, not its data.
        is_data = before == (self._recording.work, course.loader, course.loader and course.loader.index)
        if not (first and is_data and batches.extents(first[0])[1]) or isinstance(first[0], (str, bytes)):
            yield from _drained(first)
            yield from items
            return
        loop = course.loops.setdefault(where, Loop(where, where, is_range=False))
        run = steering.begin(loop, length or self._lengths.get(where))
        try:
            yield from self._serve(run, itertools.chain(_drained(first), items), items)
        finally:
            steering.book.close(run)

    def _serve(self, run: Pass, items: Iterator[object], source: object) -> Iterator[object]:
        steering = self._steering
        name = run.loop.name
        while True:
            steering.arrive(run)
            # Shards, or the like, are no batches: what a loop inside takes from them is.
            if run.loop.works and name not in self._worst and not run.has_other_batches:
                items = self._scan(run, items, never_returns(source))
            if run.at_end:
                break
            kind = steering.choose_batch(run, may_shorten=name in self._worst)
            with self._loaders.fetching():
                worst = self._worst.get(name)
                batch = [worst[kind % len(worst)].served()] if kind >= 0 and worst else list(itertools.islice(items, 1))
            if not batch:
                break
            steering.hand_over(run, batch[0])
            yield batch.pop()
        steering.book.exhaust(run)

    def _scan(self, run: Pass, items: Iterator[object], is_endless: bool) -> Iterator[object]:
        """Returns what serves the rest of this pass."""
        loop = run.loop
        size = self._recording.request.size
        ordinary: list[_Kept] = []
        heaviest: dict[batches.Axis, tuple[int, _Kept]] = {}
        weights: list[int] = []
        size_axis = None
        is_cut = False
        with self._loaders.scanning() as is_overdue:
            for batch in itertools.islice(items, _ENDLESS_DRAWS if is_endless else None):
                lengths, weight = batches.extents(batch)
                if not weights:
                    size_axis = next(
                        (axis for axis, length in lengths.items() if axis[1] >= 0 and length == size), None
                    )
                if size_axis and 0 < (count := lengths.get(size_axis, size)) < size:
                    with contextlib.suppress(Exception):  # in another epoch, its samples may be in a full batch
                        batch = filled(batch, count, size, size_axis[1])
                    lengths, weight = batches.extents(batch)
                weights.append(weight)
                if len(ordinary) < _KEPT_BATCHES:
                    ordinary.append(_Kept.of(batch))
                totals = {axis: length for axis, length in lengths.items() if axis[1] < 0} | {batches.WHOLE: weight}
                if records := [axis for axis, length in totals.items() if length > heaviest.get(axis, (0,))[0]]:
                    kept = _Kept.of(batch)
                    heaviest |= {axis: (totals[axis], kept) for axis in records}
                if is_cut := is_overdue():
                    self._recording.notes.unseen.append(_UNREAD.format(where=loop.where, seconds=self._loaders.seconds))
                    break
            batch = None
        varies = len({*weights, *filter(None, run.weights)}) > 1
        self._worst[loop.name] = list({id(kept): kept for _, kept in heaviest.values()}.values()) * varies
        self._steering.set_worst_count(loop, len(self._worst[loop.name]))
        # Padded batches of finite data are bounded by its longest sample. Packed ones change with every shuffle.
        if varies and (
            is_endless or is_cut or (size_axis is None and self._recording.earlier.passes.get(loop.name, 2) > 1)
        ):
            draws = (
                _LONG_RUN if is_endless or is_cut else len(weights) * self._recording.earlier.passes.get(loop.name, 1)
            )
            notes = self._recording.notes
            notes.stretch = max(notes.stretch, Tail.of(weights).extreme(draws) / max(weights))
        if is_endless or is_cut:
            return items
        run.length = run.levels.length = self._lengths[loop.name] = run.index + 1 + len(weights)
        return (kept.served() for kept in itertools.islice(itertools.cycle(ordinary), len(weights)))


class _Listed:
    def __init__(self, items: list[object], go_through: Callable[[], Iterator[object]]) -> None:
        self._items = items
        self._go_through = go_through

    def __iter__(self) -> Iterator[object]:
        return self._go_through()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> object:
        return self._items[index]


def _drained(items: list[object]) -> Iterator[object]:
    """Keeps none of them alive."""
    while items:
        yield items.pop()

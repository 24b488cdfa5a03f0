"""Generators and lists of batches. They are read to their end once, and from then on are served as a loader is."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchfit.core.extremes import Tail
from batchfit.core.users_code import is_users_file
from batchfit.data import batches
from batchfit.data.batch_survey import BatchSurvey, KeptBatch
from batchfit.data.loaders import length_of
from batchfit.data.numpy_if_present import NumpyArray
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.ranges import go_through
from batchfit.programs.source_lines import never_returns
from batchfit.recording.loops import Loop, Pass

_LEAST_LISTED = 64  # a shorter list is more likely one of stages or tasks, and is soon run through
_ENDLESS_DRAWS = 5000  # of a generator with no end, whose tail is extrapolated
_MOST_UNSURVEYED = 64  # turns; a loop that is not ready for its scan by then runs no model
_LONG_RUN = 1_000_000  # batches, where the run's length is not known
_UNREAD = (
    "The batches at {where} were not read to their end in {seconds:g} s; later ones may be larger. Raise scan_seconds."
)


class BatchStreams:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._steering = loaders.steering
        self._recording = loaders.steering.recording
        self._worst: dict[str, list[KeptBatch]] = {}
        self._surveys: dict[str, BatchSurvey] = {}  # until each is complete
        self._lengths: dict[str, int] = {}

    def stand_in(self, value: Any, where: str) -> object:
        if inspect.isgenerator(value):
            return self._go_through(value, where, None)
        if _is_users_loader(value):
            return _Listed(value, lambda: self._go_through(iter(value), where, length_of(value)))
        if type(value) not in (list, tuple) or len(value) < _LEAST_LISTED:
            return value
        if _are_indices(value):  # the loop makes its own batches from them, as it would from a range's slices
            return _Listed(value, lambda: map(value.__getitem__, go_through(range(len(value)), where, self._steering)))
        if batches.tensors(value[0]):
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
            is_ready = run.loop.works and not run.loop.is_being_read and not run.has_other_batches
            if is_ready and name not in self._worst:
                items = self._scan(run, items, never_returns(source))
            if run.at_end:
                break
            kind = steering.choose_batch(run, may_shorten=name in self._worst)
            with self._loaders.fetching():
                worst = self._worst.get(name)
                batch = [worst[kind % len(worst)].served()] if kind >= 0 and worst else list(itertools.islice(items, 1))
            if not batch:
                break
            if name not in self._worst and not run.has_other_batches and run.index < _MOST_UNSURVEYED:
                self._surveys.setdefault(name, BatchSurvey(self._recording.request.size)).add(batch[0])
            steering.hand_over(run, batches.extents(batch[0])[1])
            yield batch.pop()
        steering.book.exhaust(run)

    def _scan(self, run: Pass, items: Iterator[object], is_endless: bool) -> Iterator[object]:
        """Returns what serves the rest of this pass."""
        loop = run.loop
        survey = self._surveys.pop(loop.name, None) or BatchSurvey(self._recording.request.size)
        before = len(survey.weights)
        turns_left = min(loop.turns_until_ends(), default=math.inf)
        most = _ENDLESS_DRAWS if is_endless and turns_left == math.inf else max(_ENDLESS_DRAWS, turns_left)
        if self._recording.request.scouts and (is_endless or turns_left < math.inf):
            most = _ENDLESS_DRAWS
        is_whole = self._read(loop, items, survey, most)
        self._worst[loop.name] = survey.worst()
        self._steering.set_worst_count(loop, len(self._worst[loop.name]))
        notes = self._recording.notes
        if self._worst[loop.name] and loop.trains:
            notes.shapes = BatchShapes().with_drawn_costs(survey.shares()), BatchShapes()

        # Padded batches of finite data are bounded by its longest sample. Packed ones change with every shuffle.
        passes = self._recording.earlier.passes.get(loop.name, 1)
        if self._worst[loop.name] and (not is_whole or (survey.size_axis is None and passes > 1)):
            draws = passes * len(survey.weights) if is_whole else min(turns_left, _LONG_RUN)
            notes.stretch = max(notes.stretch, Tail.of(survey.weights).extreme(draws) / max(survey.weights))
        if not is_whole:
            return items
        count = len(survey.weights) - before
        run.length = run.levels.length = self._lengths[loop.name] = run.index + 1 + count
        return (kept.served() for kept in itertools.islice(itertools.cycle(survey.ordinary), count))

    def _read(self, loop: Loop, items: Iterator[object], survey: BatchSurvey, most: float) -> bool:
        """Whether that was all of them."""
        with self._loaders.scanning() as is_overdue:
            for batch in items:
                survey.add(batch)
                if len(survey.weights) >= most:
                    return False
                if is_overdue():
                    self._recording.notes.unseen.append(_UNREAD.format(where=loop.where, seconds=self._loaders.seconds))
                    return False
        return True


class _Listed:
    def __init__(self, items: Sequence[object], iterate: Callable[[], Iterator[object]]) -> None:
        self._items = items
        self._iterate = iterate

    def __iter__(self) -> Iterator[object]:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> object:
        return self._items[index]

    def __getattr__(self, name: str) -> object:
        return getattr(self._items, name)


def _is_users_loader(value: Any) -> bool:
    """An object that hands out batches, by a class of the program's own."""
    method = inspect.getattr_static(type(value), "__iter__", None)
    is_other = isinstance(value, (DataLoader, torch.nn.Module, Mapping))
    return inspect.isfunction(method) and is_users_file(method.__code__.co_filename) and not is_other


def _are_indices(items: Sequence[Any]) -> bool:
    """Flat arrays of whole numbers, all about as long as each other but for the last."""
    first = items[0]
    if not isinstance(first, (torch.Tensor, NumpyArray)) or "int" not in str(first.dtype):
        return False
    shapes: set[tuple[int, ...]] = {getattr(item, "shape", ()) for item in items[:-1]}
    return all(len(shape) == 1 for shape in shapes) and max(shapes)[0] - min(shapes)[0] <= 1


def _drained(items: list[object]) -> Iterator[object]:
    """Keeps none of them alive."""
    while items:
        yield items.pop()

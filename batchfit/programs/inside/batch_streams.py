"""Generators and lists of batches. They are read to their end once, and from then on are served as a loader is."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, default_collate

from batchfit.core.users_code import is_users_file
from batchfit.data import batches
from batchfit.data.loaders import length_of
from batchfit.data.numpy_if_present import NumpyArray
from batchfit.programs.inside.iterator_parts import generator_in, is_endless
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.ranges import go_through
from batchfit.programs.inside.surveys import Surveyed, origin_of
from batchfit.recording.loops import Loop, Pass

_LEAST_LISTED = 64  # a shorter list is more likely one of stages or tasks, and is soon run through


class BatchStreams:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._steering = loaders.steering
        self._recording = loaders.steering.recording
        self._surveys = loaders.surveys

    def stand_in(self, value: Any, where: str) -> object:
        if inspect.isgenerator(value) or generator_in(value):
            return self._go_through(value, where, None, origin_of_source(value), is_endless(value))
        if is_users_loader(value):
            return _Listed(
                value, lambda: self._go_through(iter(value), where, length_of(value), origin_of_source(value))
            )
        if _hands_out_indices(value):
            return _Listed(value, lambda: self._go_through_indices(value, where))
        if type(value) not in (list, tuple) or len(value) < _LEAST_LISTED:
            return value
        if _are_indices(value):  # the loop makes its own batches from them, as it would from a range's slices
            return _Listed(value, lambda: map(value.__getitem__, go_through(range(len(value)), where, self._steering)))
        if batches.tensors(value[0]):
            return _Listed(value, lambda: self._go_through(iter(value), where, len(value), origin_of_source(value)))
        return value

    def serve(self, source: Iterator[object], where: str, origin: object, has_no_end: bool) -> Iterator[object]:
        """For as long as the program keeps ``source`` alive."""
        return self._go_through(_Unheld(source), where, None, origin, has_no_end)

    def _go_through_indices(self, source: Any, where: str) -> Iterator[object]:
        """The loop makes its own batches from them, and any will do for a turn that it jumps to."""
        indices = self._loaders.original(source) if isinstance(source, DataLoader) else iter(source)
        return (batch for _, batch in zip(go_through(range(len(source)), where, self._steering), indices, strict=False))

    def _go_through(
        self, items: Iterator[object], where: str, length: int | None, origin: object, has_no_end: bool = False
    ) -> Iterator[object]:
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
        found = self._surveys.begin_pass(loop, origin)
        run = steering.begin(loop, length or found.length)
        try:
            yield from self._serve(run, found, itertools.chain(_drained(first), items), has_no_end)
        finally:
            steering.book.close(run)

    def _serve(self, run: Pass, found: Surveyed, items: Iterator[object], has_no_end: bool) -> Iterator[object]:
        steering = self._steering
        surveys = self._surveys
        while True:
            while steering.book.pass_idly(run):
                with self._loaders.fetching():
                    batch = list(itertools.islice(items, 1))
                if not batch:
                    return steering.book.exhaust(run)
                yield batch.pop()
            steering.arrive(run)
            if surveys.is_due(run) and (count := surveys.read(run, items, has_no_end)) is not None:
                surveys.set_length(run, run.index + 1 + count)
                items = (kept.served() for kept in itertools.islice(itertools.cycle(found.batches.ordinary), count))
            if run.at_end:
                break
            kind = steering.choose_batch(run, may_shorten=found.is_read)
            with self._loaders.fetching():
                worst = found.worst if found.is_read and kind >= 0 else []
                batch = [worst[kind % len(worst)].served()] if worst else list(itertools.islice(items, 1))
            if not batch:
                break
            surveys.see(run, batch[0])
            steering.hand_over(run, batches.extents(batch[0])[1])
            yield batch.pop()
        steering.book.exhaust(run)


class _Unheld:
    """Takes from an iterator without keeping it alive."""

    def __init__(self, source: Iterator[object]) -> None:
        self._source = weakref.ref(source)

    def __iter__(self) -> _Unheld:
        return self

    def __next__(self) -> object:
        return next(iter(()) if (source := self._source()) is None else source)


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


def origin_of_source(source: object) -> object:
    """A generator that has not begun holds just its arguments."""
    source = generator_in(source) or source
    return origin_of(inspect.getgeneratorlocals(source).values() if inspect.isgenerator(source) else [source])


def is_users_loader(value: Any) -> bool:
    """An object that hands out batches, by a class of the program's own."""
    method = inspect.getattr_static(type(value), "__iter__", None)
    is_other = isinstance(value, (DataLoader, torch.nn.Module, Mapping))
    return inspect.isfunction(method) and is_users_file(method.__code__.co_filename) and not is_other


def _hands_out_indices(value: Any) -> bool:
    """A batch sampler, or a loader over the numbers from 0 up."""
    if type(value) is BatchSampler:
        return bool(length_of(value))
    if type(value) is not DataLoader or value.collate_fn is not default_collate or not value.batch_size:
        return False
    numbers: Any = value.dataset
    if type(numbers) is TensorDataset and len(numbers.tensors) == 1:
        numbers = numbers.tensors[0]
    if type(numbers) in (torch.Tensor, NumpyArray) and numbers.ndim == 1:
        numbers = numbers[:_LEAST_LISTED].tolist()
    is_counted = type(numbers) in (list, range) and all(type(one) is int for one in numbers[:_LEAST_LISTED])
    return is_counted and list(numbers[:_LEAST_LISTED]) == list(range(_LEAST_LISTED)) and bool(length_of(value))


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

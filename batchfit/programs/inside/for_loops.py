"""What a ``for`` line goes through is swapped for a stand-in, for the moment in which the line begins its loop."""

from __future__ import annotations

import ast
import inspect
import itertools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from batchfit.data.loaders import length_of
from batchfit.programs.inside.batch_streams import BatchStreams
from batchfit.programs.inside.frames import Place
from batchfit.programs.inside.ranges import SkippingRange, go_through, is_steered
from batchfit.programs.inside.steering import Steering
from batchfit.programs.source_lines import Source
from batchfit.programs.source_loops import is_split, variable_of
from batchfit.report.text import place

_ENDLESS = 1 << 62
_SPLITTERS = ("split", "array_split", "tensor_split", "chunk")
_FEW_BATCHES = 100
_MOST_MISSES = 3  # after which a line is taken to go through nothing of interest, and costs nothing more


class ForLoops:
    """Elsewhere a name must stay what it is: ``range`` a type, say."""

    def __init__(self, steering: Steering, streams: BatchStreams) -> None:
        self.put_back: list[Callable[[], object]] = []
        self._steering = steering
        self._streams = streams
        self._entries: dict[tuple[CodeType, int], int] = {}  # the line is also run for each further turn
        self._misses: Counter[tuple[CodeType, int]] = Counter()

    def see_line(self, frame: FrameType, source: Source, line: int) -> None:
        key = frame.f_code, line
        if self._entries.setdefault(key, frame.f_lasti) != frame.f_lasti or self._misses[key] >= _MOST_MISSES:
            return
        where = place(source.file, line)
        if not self._steering.may_steer or self._steering.is_left_alone(where):
            return
        for node in source.iterated[line]:
            is_call = isinstance(node, ast.Call)
            if is_split(node):
                self.put_back.append(self._shadow_split(frame, where))
            variable = variable_of(node.func if isinstance(node, ast.Call) else node)
            if variable and (home := Place.of(variable, frame)):
                found = home.peek()
                stand_in = self._for_callee(found, where) if is_call else self._streams.stand_in(found, where)
                if stand_in is not found:
                    self.put_back.append(home.shadow(stand_in))
        self._misses[key] += not self.put_back

    def restore_names(self) -> None:
        while self.put_back:
            self.put_back.pop()()

    def _shadow_split(self, frame: FrameType, where: str) -> Callable[[], object]:
        """In the class, since the tensor may have no name, as in ``rows[order].split(size)``."""
        split = torch.Tensor.split

        def split_into_batches(tensor: torch.Tensor, *arguments: Any, **named: Any) -> object:
            parts = split(tensor, *arguments, **named)
            if getattr(inspect.currentframe(), "f_back", None) is not frame:  # a library's, on the way to the tensor
                return parts
            self.restore_names()
            return self._streams.stand_in(parts, where)

        torch.Tensor.split = split_into_batches  # type: ignore[assignment]
        return lambda: setattr(torch.Tensor, "split", split)

    def _for_callee(self, callee: Any, where: str) -> object:
        steering = self._steering

        def calling(function: Callable[..., object]) -> Callable[..., object]:
            def call(*arguments: object, **named: object) -> object:
                self.restore_names()
                return function(*arguments, **named)

            return call

        def counting(start: Any = 0, step: Any = 1) -> Iterator[object]:
            if type(start) is not int or type(step) is not int or step <= 0:
                return itertools.count(start, step)
            return go_through(range(start, _ENDLESS, step), where, steering, has_no_length=True)

        def slicing(iterable: Iterable[object], *bounds: Any) -> Iterator[object]:
            if [*map(type, bounds)] != [int] or bounds[0] < 0 or not _sets_length(bounds[0], iterable):
                return itertools.islice(iterable, *bounds)
            items = iter(iterable)
            return map(next, (items for _ in go_through(range(*bounds), where, steering)))  # which keeps no item

        def numbering(iterable: Iterable[object], start: Any = 0) -> _Numbered:
            numbered = _Numbered(iter(iterable), operator.index(start))
            steering.foresight.counters.add(f"the index at {where}", Place(numbered, "count"))
            return numbered

        def zipping(*iterables: Any, strict: bool = False) -> Iterator[object]:
            """A count that jumps would leave behind the data beside it."""
            if strict or len(iterables) <= 1:
                return zip(*iterables, strict=strict)
            if not is_steered(iterables[0]):
                following: list[Any] = [
                    self._streams.stand_in(one, f"{where} (zip {number})") if inspect.isgenerator(one) else one
                    for number, one in enumerate(iterables[1:], 1)
                ]
                return zip(iterables[0], *following, strict=False)
            counts, *others = iterables
            data: Any = others[0] if len(others) == 1 else zip(*others, strict=False)
            served: Any = self._streams.stand_in(data, f"{where} (zip)")
            pairs = zip(counts, served, strict=False)
            return pairs if len(others) == 1 else itertools.starmap(lambda count, rest: (count, *rest), pairs)

        if callee is zip:
            return calling(zipping)
        if callee is range:
            return calling(lambda *bounds: SkippingRange(range(*bounds), where, steering))
        if callee is enumerate:
            return calling(numbering)
        if callee is itertools.islice:
            return calling(slicing)
        if callee is itertools.count:
            return calling(counting)
        function = getattr(callee, "__func__", callee)
        is_function = inspect.isfunction(function)
        if is_function and function.__name__ == "trange" and (bar := function.__globals__.get("tqdm")):
            return calling(lambda *bounds, **named: bar(SkippingRange(range(*bounds), where, steering), **named))
        is_users = is_function and steering.is_users(function.__code__)
        makes_batches = is_users or _is_splitter(callee) or callee is DataLoader or callee is BatchSampler
        if not makes_batches and not inspect.isgeneratorfunction(function):
            return callee

        def serving(*arguments: object, **named: object) -> object:
            """A library's generator makes batches only if it is given their size."""
            numbers = [one for one in (*arguments, *named.values()) if type(one) is int]
            value = callee(*arguments, **named)
            is_served = makes_batches or steering.recording.request.size in numbers
            return self._streams.stand_in(value, where) if is_served else value

        return calling(serving)


def _sets_length(most: int, iterable: Iterable[object]) -> bool:
    """Whether jumps must count towards that bound. A loader that is left after a few batches makes none."""
    if isinstance(iterable, DataLoader):
        return _FEW_BATCHES < most < (length_of(iterable) or math.inf)
    return not isinstance(iterable, Sized)


def _is_splitter(callee: object) -> bool:
    libraries = (sys.modules.get(name) for name in ("numpy", "torch"))
    return callable(callee) and any(
        callee is getattr(library, name, None) for library in libraries for name in _SPLITTERS
    )


class _Numbered:
    """``enumerate``, with a count that can be moved on."""

    def __init__(self, items: Iterator[object], start: int) -> None:
        self.count = start
        self._items = items

    def __iter__(self) -> _Numbered:
        return self

    def __next__(self) -> tuple[int, object]:
        item = next(self._items)
        self.count += 1
        return self.count - 1, item

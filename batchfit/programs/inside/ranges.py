"""``range``, for loops with no DataLoader and for epochs: it leaves turns out, and keeps its values and length true."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from types import FrameType
from typing import Any, SupportsIndex

from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.steering import Steering
from batchfit.recording.loops import Loop
from batchfit.report.text import place

_MOST_IDLE_PASSES = 3  # after which a loop is taken to run no model, and costs nothing more


class Ranges:
    """The line tracer asks it for a stand-in, on each line that makes a loop's range."""

    def __init__(self, steering: Steering, tracer: LineTracer) -> None:
        self._steering = steering
        self._recorder = steering.recorder
        self._loops = steering.recording.course.loops
        self._tracer = tracer

    def makers(self, frame: FrameType) -> dict[str, object]:
        """What the names stand for, on a line that makes a loop's range."""
        if self._recorder.is_paused or self._recorder.is_in_model or "range" in frame.f_globals:
            return {}
        where = place(frame.f_code.co_filename, frame.f_lineno)
        trange = frame.f_globals.get("trange")
        if (loop := self._loops.get(where)) and not loop.works and len(loop.passes) >= _MOST_IDLE_PASSES:
            return {}

        def make(*arguments: SupportsIndex) -> SkippingRange:
            self._tracer.restore_names()
            return SkippingRange(range(*arguments), where, self)

        def make_bar(*arguments: SupportsIndex, **named: object) -> object:
            values = make(*arguments)
            return trange.__globals__["tqdm"](values, **named)  # type: ignore[union-attr]

        return {"range": make} | ({"trange": make_bar} if "tqdm" in getattr(trange, "__globals__", ()) else {})

    def go_through(self, values: range, where: str) -> Iterator[int]:
        steering = self._steering
        recorder = self._recorder
        loop = self._loops.setdefault(where, Loop(where, where, is_range=True))
        run = steering.begin(loop, length := operator.length_hint(iter(values)))
        try:
            while run.index + 1 < length:
                is_idle = run.index >= 0 and not run.works and steering.recording.work == run.work
                if recorder.is_paused or is_idle:
                    run.index += 1
                else:
                    steering.arrive(run)
                    steering.choose_index(run)
                yield values[run.index]
            if not recorder.is_paused:
                steering.arrive(run)
                steering.book.exhaust(run)
        finally:
            steering.book.close(run)


class SkippingRange:
    def __init__(self, values: range, where: str, ranges: Ranges) -> None:
        self._values = values
        self._where = where
        self._ranges = ranges

    def __iter__(self) -> Iterator[int]:
        return self._ranges.go_through(self._values, self._where)

    def __reversed__(self) -> Iterator[int]:
        return self._ranges.go_through(self._values[::-1], self._where)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> object:
        return self._values[index]

    def __contains__(self, value: object) -> bool:
        return value in self._values

    def __getattr__(self, name: str) -> object:
        return getattr(self._values, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._values.__reduce__()

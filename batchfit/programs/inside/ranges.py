"""``range``, for loops with no DataLoader and for epochs: it leaves turns out, and keeps its values and length true."""

import operator
from collections.abc import Iterator
from typing import Any

from batchfit.programs.inside.steering import Steering


def go_through(values: range, where: str, steering: Steering, has_no_length: bool = False) -> Iterator[int]:
    if not (loop := steering.own_loop(where, has_no_length)):
        yield from values
        return
    length = operator.length_hint(iter(values))
    run = steering.begin(loop, None if has_no_length else length)
    try:
        while run.index + 1 < length:
            if run.works and steering.recorder.is_paused:  # it is in a generator, which is now read as data
                steering.book.leave_alone(loop)
                yield from values[run.index + 1 :]
                return
            steering.take_turn(run, {f"the value at {where}": values[run.index + 1]})
            yield values[run.index]
        if not steering.recorder.is_paused:
            steering.arrive(run)
            steering.book.exhaust(run)
    finally:
        steering.leave(run)


class SkippingRange:
    def __init__(self, values: range, where: str, steering: Steering) -> None:
        self._values = values
        self._where = where
        self._steering = steering

    def __iter__(self) -> Iterator[int]:
        return go_through(self._values, self._where, self._steering)

    def __reversed__(self) -> Iterator[int]:
        return go_through(self._values[::-1], self._where, self._steering)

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


def is_steered(value: object) -> bool:
    return isinstance(value, SkippingRange) or getattr(value, "gi_code", None) is go_through.__code__

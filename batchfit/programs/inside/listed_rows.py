"""Lists of one length, such as texts and their labels, as one dataset."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from batchfit.programs.inside.containers import may_vary


class Rows:
    def __init__(self, columns: list[list[object]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[object, ...]:
        return tuple(column[index] for column in self.columns)

    @property
    def vary(self) -> bool:
        return any(map(may_vary, self.columns))

    def fingerprint(self) -> list[int]:
        """The same for the same samples in any order. Numbers are left out, since an order is made anew."""
        return [len(column) if type(column[0]) is int else sum(map(id, column)) for column in self.columns]

    @contextlib.contextmanager
    def filled_with(self, rows: list[Any]) -> Iterator[None]:
        set_aside = [column[:] for column in self.columns]
        for column, items in zip(self.columns, zip(*rows, strict=True), strict=True):
            column[:] = itertools.islice(itertools.cycle(items), len(column))
        try:
            yield
        finally:
            for column, own in zip(self.columns, set_aside, strict=True):
                column[:] = own

"""The sizes that Lightning's ``power`` and ``binsearch`` go through, which do not end with the data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from batchfit.core.records import Limit
from batchfit.search.space import Space


@dataclass(frozen=True)
class DoublingSpace(Space):
    """It ends at the first size that holds all the data. A trial that gets no batch there brings the ceiling down."""

    current_size: int = 0  # in the user's attribute
    knows_length: bool = False

    @classmethod
    def like(cls, space: Space, current_size: object) -> DoublingSpace:
        return cls(**vars(space), current_size=current_size if isinstance(current_size, int) else 0)

    def below(self, ceiling: int, reason: Limit) -> Space:
        if reason is not Limit.DATASET or self.knows_length:
            return super().below(ceiling, reason)
        # Lightning leaves a size alone that holds all the data already.
        first = self.current_size if self.current_size >= ceiling else self.first
        return replace(self, first=first, knows_length=True).below(doubled_past(ceiling, first), reason)


def doubled_past(length: int, size: int) -> int:
    while size < length:
        size *= 2
    return size

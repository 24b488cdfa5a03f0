"""Replay a loop that keeps memory from every turn, at its real length.

What it keeps is often cut from a large free block, which then serves no large request again. So a pile can cost far
more than its bytes, and how much more changes from one size to the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchfit.memory.allocator import CachingAllocator
from batchfit.memory.trace import EARLIER_BLOCK, Event

_MOST_REQUESTS = 3_000_000  # counted rather than timed, so that a busy machine gets the same answer
_STEP_DOWN = 0.015


@dataclass(frozen=True)
class PileShape:
    turns: int  # in the real run, at the traced size
    traced_turns: int
    follows_size: bool  # whether a larger size has fewer turns
    bytes_per_turn: float
    join_factor: float


class PileRun:
    def __init__(
        self, events: list[Event], period: tuple[int, int, int], size: int, weights_end: int, shape: PileShape
    ) -> None:
        """``period`` is where a stretch that repeats ends, its events, and its turns."""
        end, self._length, self._turns = period
        self._opening, self._size, self._shape, self._requests = events[:end], size, shape, 0
        self._rest = events[end:]  # such as an evaluation, which meets the cache that the pile has cut up
        first, second, self._last = (events[end - n * self._length :][: self._length] for n in (3, 2, 1))
        # Where each turn joins the pile anew, that block grows by the same amount every time.
        self._growth = [
            c - b if c - b == b - a > 0 else 0 for (_, a), (_, b), (_, c) in zip(first, second, self._last, strict=True)
        ]
        self._weights = {count // part for _, count in events[:weights_end] for part in (1, 2)}

    @classmethod
    def of(
        cls, events: list[Event], ends: Sequence[int], turns: int, size: int, weights_end: int, shape: PileShape
    ) -> "PileRun | None":
        """``ends`` are those of turns with full batches. None unless three stretches of ``turns`` are alike."""
        for index in range(3 * turns, len(ends)):
            marks = [ends[index - n * turns] for n in (3, 2, 1, 0)]
            forms = {_form(events, marks[n], marks[n + 1]) for n in range(3)}
            if len(forms) == 1 and marks[2] < marks[3] <= len(events):
                return cls(events, (marks[3], marks[3] - marks[2], turns), size, weights_end, shape)
        return None

    def fits(self, size: int, cap_bytes: int, max_split_bytes: float) -> bool | None:
        """None if the run is too long to replay."""
        shape = self._shape
        turns = shape.turns * self._size / size if shape.follows_size else shape.turns
        repeats = max(0, round((turns - shape.traced_turns) / self._turns))
        if self._requests + len(self._opening) + len(self._rest) + repeats * self._length > _MOST_REQUESTS:
            return None
        allocator = CachingAllocator(cap_bytes, max_split_bytes)
        fits = allocator.run(self._events(size, repeats, int(turns * shape.bytes_per_turn * size / self._size)))
        self._requests += 2 * allocator.requests
        return fits

    def largest_size(self, most: int, cap_bytes: int, max_split_bytes: float) -> int | None:
        for size in range(most, most // 3, -max(1, int(most * _STEP_DOWN))):
            if self.fits(size, cap_bytes, max_split_bytes) is not False:
                return size
        return None

    def _events(self, size: int, repeats: int, pile_bytes: int) -> Iterator[Event]:
        def scaled(count: int) -> int:
            return count // self._size * size if count % self._size == 0 and count not in self._weights else count

        yield from ((block, scaled(count)) for block, count in self._opening)
        period = [
            (block, scaled(count), scaled(more)) for (block, count), more in zip(self._last, self._growth, strict=True)
        ]
        # A block is named by the event that allocates it, so the same turn later has names further on.
        for repeat in range(1, repeats + 1):
            shift = repeat * self._length
            yield from (
                (block + shift, count + repeat * more) for block, count, more in period if block != EARLIER_BLOCK
            )
        joined = 0 if any(self._growth) else int(pile_bytes * self._shape.join_factor)
        parts = range(-(-joined // max(1, pile_bytes)))
        yield from ((-2 - part, min(pile_bytes, joined - part * pile_bytes)) for part in parts)
        yield from ((-2 - part, 0) for part in parts)
        recent, shift = len(self._opening) - self._length, repeats * self._length
        yield from ((block + shift * (block >= recent), scaled(count)) for block, count in self._rest)


def _form(events: list[Event], start: int, end: int) -> tuple[tuple[int, bool], ...]:
    return tuple((block - start if block != EARLIER_BLOCK else 0, count > 0) for block, count in events[start:end])

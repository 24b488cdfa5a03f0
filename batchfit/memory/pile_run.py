"""A loop that keeps memory from every turn, at its real length.

What it keeps is often cut from a large free block, which then serves no large request again. So a pile can cost far
more than its bytes, and how much more changes from one size to the next.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchfit.memory.events import FLUSH, Event, height, position_of

_MOST_EVENTS = 3_000_000  # they are held in a list, in the host memory of the program
_OVERLAP = 2  # stretches whose blocks may still be in use, without being part of the pile
_REPEATED = 1 << 40  # keeps the names of repeated blocks apart from the trace's own
_HEAVY, _LASTING = 1 << 43, 1 << 44
_HEAVY_TURNS = 16  # in a run, the last of them beside the whole pile


@dataclass(frozen=True)
class PileShape:
    turns: int  # in the real run, at the traced size
    traced_turns: int
    follows_size: bool  # whether a larger size has fewer turns
    bytes_per_turn: float
    join_factor: float
    spans_run: bool = False  # otherwise each epoch builds it anew
    # One that comes now and then; the pile is cut from the large blocks that it leaves.
    heavy_turn: Sequence[Event] = ()
    epoch_samples: int | None = None  # if each epoch of the run ends with a short batch
    lasting: Sequence[int] = ()  # the bytes of blocks that come to stay after the traced pass, such as a memory bank


class PileRun:
    def __init__(
        self, events: list[Event], ends: Sequence[int], turns: int, size: int, weights: set[int], shape: PileShape
    ) -> None:
        """``ends`` bound the turns of three stretches that are alike, each of ``turns`` turns."""
        marks = ends[::turns]
        first, second, third = (events[start:end] for start, end in itertools.pairwise(marks))
        # Where each turn joins the pile anew, that block grows by the same amount every time.
        self._period = [
            (block, a, c - b if c - b == b - a > 0 else 0)
            for (block, a), (_, b), (_, c) in zip(first, second, third, strict=True)
        ]
        self._turn_spans = list(itertools.pairwise(end - ends[0] for end in ends[: turns + 1]))  # within a stretch
        self._opening = events[: marks[1]]
        self._length = len(first)
        self._turns = turns
        self._size = size
        self._shape = shape
        self._traced = next(n for n in itertools.count(3) if not self._is_repeat(events, marks[0], n))
        self._rest_start = marks[0] + self._traced * self._length
        self._rest = events[self._rest_start :]  # such as an evaluation, which meets the cache that the pile has cut up
        self._weights = weights

    @classmethod
    def of(
        cls, events: list[Event], ends: Sequence[int], turns: int, size: int, weights: set[int], shape: PileShape
    ) -> "PileRun | None":
        """``ends`` are those of turns with full batches. None unless three stretches of ``turns`` are alike."""
        for index in range(3 * turns, len(ends)):
            latest = ends[index - 3 * turns : index + 1]
            marks = latest[::turns]
            forms = {_form(events, marks[n], marks[n + 1]) for n in range(3)}
            if len(forms) == 1 and marks[2] < marks[3] <= len(events):
                return cls(events, latest, turns, size, weights, shape)
        return None

    def events(self, size: int) -> Iterator[Event] | None:
        """None if the run is too long to replay, or so short that a validation builds all of it."""
        shape = self._shape
        turns = shape.turns * self._size / size if shape.follows_size else shape.turns
        stretches = self._traced + round((turns - shape.traced_turns) / self._turns)
        count = len(self._opening) + len(self._rest) + stretches * self._length
        if stretches < _OVERLAP or count > _MOST_EVENTS:
            return None
        return self._events(size, stretches, int(turns * shape.bytes_per_turn * size / self._size))

    def tensor_limit(self, cap_bytes: int, most: int) -> int:
        """Up to ``most``, about the size at which the tensors alone would fill the cap."""
        if most <= self._size:
            return most
        low, high = (height(self.events(size) or ()) for size in (self._size, most))
        if not 0 < low < cap_bytes < high:
            return most
        return self._size + (most - self._size) * (cap_bytes - low) // (high - low)

    def _is_repeat(self, events: list[Event], start: int, number: int) -> bool:
        shift = number * self._length
        expected = [(b if b < 0 else b + shift, count + number * more) for b, count, more in self._period]
        return events[start + shift : start + shift + self._length] == expected

    def _events(self, size: int, stretches: int, pile_bytes: int) -> Iterator[Event]:
        def scaled(count: int, samples: int = size) -> int:
            return count // self._size * samples if count % self._size == 0 and count not in self._weights else count

        def later(block: int, by_stretches: int) -> int:
            """A block is named by the event that allocates it, so the same turn later has names further on."""
            block += by_stretches * self._length
            return block if position_of(block) < len(self._opening) else block + _REPEATED

        yield from ((block, scaled(count)) for block, count in self._opening)
        period = [(block, scaled(count), scaled(more)) for block, count, more in self._period]
        # A short batch leaves the ends of large blocks free, and what it keeps pins them there.
        full_batches, left = divmod(self._shape.epoch_samples or 0, size)
        short = [(b, scaled(count, size if more else left), scaled(more)) for b, count, more in self._period]
        for number in range(1, stretches):
            if number == max(1, stretches - _OVERLAP) and not any(more for _, _, more in period):  # else it is the pile
                yield from enumerate(self._shape.lasting, _LASTING)
            for turn, (start, end) in enumerate(self._turn_spans, number * self._turns):
                ends_epoch = left > 0 and turn % (full_batches + 1) == 0
                own = short[start:end] if ends_epoch else period[start:end]
                yield from ((later(block, number), count + number * more) for block, count, more in own if block >= 0)
            if (stretches - 1 - number) % (1 + stretches // _HEAVY_TURNS) == 0:
                yield from ((block + _HEAVY, scaled(count)) for block, count in self._shape.heavy_turn)
        joined = 0 if any(more for _, _, more in period) else int(pile_bytes * self._shape.join_factor)
        parts = range(-(-joined // max(1, pile_bytes)))
        yield from ((FLUSH - 1 - part, min(pile_bytes, joined - part * pile_bytes)) for part in parts)
        yield from ((FLUSH - 1 - part, 0) for part in parts)
        for block, count in self._rest:
            if self._rest_start - _OVERLAP * self._length <= position_of(block) < self._rest_start:
                yield later(block, stretches - self._traced), 0
            elif len(self._opening) - self._length <= position_of(block) < len(self._opening):  # the pile is let go
                yield from ((later(block, number), 0) for number in range(stretches - _OVERLAP))
            else:
                yield block, scaled(count)


def _form(events: list[Event], start: int, end: int) -> tuple[tuple[int, bool], ...]:
    return tuple((block - start if block >= 0 else 0, count > 0) for block, count in events[start:end])

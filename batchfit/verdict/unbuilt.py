"""Memory that the real run comes to hold, which no trial builds and no pile's rate describes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from batchfit.core.units import format_bytes
from batchfit.recording.loops import MOST_KEEPS, Loop
from batchfit.recording.recording import Recording

_PROOF_STEPS = 3  # that follow the first, which makes what is made once; two of them may have the same shape
_LEAST_AMOUNTS = 3  # that differ; fewer may be things that are made late
_LAST_STEPS = 2  # whose blocks are still in use as the trace ends


class Unbuilt(NamedTuple):
    bytes: int
    cause: str


def unbuilt_memory(recording: Recording) -> Iterator[Unbuilt]:
    if garbage := recording.garbage_bytes:
        yield Unbuilt(
            garbage,
            "A reference cycle holds tensors of every step until Python's collector runs, which can come to "
            f"{format_bytes(garbage)} or more. Break the cycle, or call gc.collect() in every step.",
        )
    if cached := max(cached_by_shape(recording), recording.earlier.cached_bytes):
        yield Unbuilt(
            cached,
            f"Each new shape of batch leaves a tensor behind, as in a cache, which can come to {format_bytes(cached)}. "
            "Bound the cache, or pad to fewer shapes.",
        )
    for loop in recording.course.working_loops if recording.request.validation else ():
        if kept := _kept_later(loop):
            yield Unbuilt(
                kept,
                f"The loop at {loop.where} keeps memory every so many steps, more often than a trial follows, which "
                f"can come to another {format_bytes(kept)}. Move it off the device.",
            )


def _kept_later(loop: Loop) -> int:
    if len(loop.keeps) < MOST_KEEPS:
        return 0
    before, last = loop.keeps[MOST_KEEPS - 2 : MOST_KEEPS]
    return last.bytes * ((loop.real_turns - last.real_turns) // (last.real_turns - before.real_turns))


def cached_by_shape(recording: Recording) -> int:
    """A trial's small batches are all alike, so only its few full ones show this."""
    allocations = recording.allocations
    shapes = recording.notes.shapes[0]
    fields = shapes.fields or shapes.hidden_fields
    main = recording.course.main_loop
    if not (fields and main) or recording.course.piles:
        return 0
    freed = {block for block, count in allocations.events if not count}
    steps = list(itertools.pairwise(allocations.step_ends[:-_LAST_STEPS]))

    def amounts_kept_by(spans: list[tuple[int, int]]) -> set[int]:
        stretches = (allocations.events[start:end] for start, end in spans)
        return {sum(count for block, count in events if block not in freed) for events in stretches} - {0}

    if len(amounts_kept_by(steps[:_PROOF_STEPS])) < _PROOF_STEPS - 1:
        return 0
    amounts = amounts_kept_by(steps)
    if len(amounts) < _LEAST_AMOUNTS:
        return 0
    batch_shapes = math.prod(field.padded_lengths(recording.request.size) for field in fields)
    # Each shape counts once, so the rare long ones weigh as much as the usual ones.
    return int((min(amounts) + max(amounts)) / 2 * min(batch_shapes, main.real_turns))

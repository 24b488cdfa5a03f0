"""What the CPU's heap makes, in a long run, of the blocks that a trial saw."""

import random

from batchfit.core.heap import HeapGrowth
from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.core.units import format_bytes
from batchfit.recording.recording import Recording

_DRAWS, _RARE_DRAWS = 200, 4  # a batch that is shorter than 98% of them comes too seldom to cut up the heap


def heap_growth(recording: Recording) -> HeapGrowth | None:
    heap = recording.heap
    size = recording.request.size
    facts = recording.notes.facts
    if not heap.blocks.total_bytes:
        return None
    sizes = {1, *(max(1, round(size * 2 ** (half / 2))) for half in range(-6, 11))}
    shares = {one: _least_share(recording, one) for one in sizes}
    length = facts.length if facts.keeps_last_batch else None
    return HeapGrowth(heap.blocks, heap.free_bytes, size, heap.threshold, shares, length)


def outgrown(recording: Recording, growth: HeapGrowth | None, peak_bytes: int | None) -> Failure | None:
    """Only a validation fails by it, since a larger size may put less in the heap. The growth may use the margin."""
    budget = recording.device.budget_bytes
    if not (growth and recording.request.validation and peak_bytes and budget):
        return None
    added = growth.bytes_at(recording.request.size)
    if not added or peak_bytes + added <= budget:
        return None
    return Failure(
        Outcome.OUT_OF_MEMORY,
        f"It ran, but in a long run the heap can grow by {format_bytes(added)}, which with the peak of "
        f"{format_bytes(peak_bytes)} is over the budget of {format_bytes(budget)}.",
    )


def _least_share(recording: Recording, size: int) -> float:
    shapes = recording.notes.shapes[0]
    seen = {step.batch_bytes for step in recording.steps}
    # Of a loader that hides its samples, the heaviest batches and some ordinary ones are all that is known.
    if not shapes.shapes_vary or (not shapes.fields and len(seen) == 1 and all(seen)):
        return 1
    chance = random.Random(0)
    drawn = sorted(min(shapes.draw(1 if shapes.is_mixture else size, 0, chance)) for _ in range(_DRAWS))
    return drawn[_RARE_DRAWS]

"""Keep the search off sizes at which the CPU's heap would outgrow the budget in a long run."""

from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.requests import TrialReply
from batchfit.search.estimate import Estimate
from batchfit.search.space import Space

_FILL = 0.97  # of the budget; the heap makes a peak harder to predict


def with_room_for_heap(space: Space, replies: Sequence[TrialReply]) -> Space:
    """Validation refuses those sizes too; this saves the trials. Powers of two have no neighbours to turn to."""
    growths = [reply.heap_growth for reply in replies if reply.heap_growth]
    estimate = Estimate.of([reply.trial for reply in replies])
    if not (growths and estimate and estimate.anchor.budget_bytes) or space.settings.mode == "power":
        return space
    growth = max(growths, key=lambda one: one.measured_size)
    most_bytes = _FILL * estimate.anchor.budget_bytes
    passed = {reply.trial.batch_size for reply in replies if reply.trial.validation and reply.trial.fits}

    def is_wasteful(size: int) -> bool:
        added = growth.bytes_at(size)
        return added > 0 and size not in passed and estimate.bytes_at(size) + added > most_bytes

    return replace(space, is_wasteful=is_wasteful)

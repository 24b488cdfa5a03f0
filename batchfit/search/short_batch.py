"""Keep the search off sizes whose short last batch would leave too much in the CPU's heap."""

from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.requests import TrialReply
from batchfit.search.estimate import Estimate
from batchfit.search.predictive import EXPECTED_FILL_UNCACHED
from batchfit.search.space import Space


def without_wasteful_sizes(space: Space, replies: Sequence[TrialReply]) -> Space:
    """Validation refuses them too; this saves those trials. Powers of two have no neighbours to turn to."""
    wastes = [reply.heap_waste for reply in replies if reply.heap_waste]
    estimate = Estimate.of([reply.trial for reply in replies])
    if not (wastes and estimate and estimate.anchor.cap_bytes) or space.settings.mode == "power":
        return space
    waste = max(wastes, key=lambda one: one.measured_size)
    most_bytes = EXPECTED_FILL_UNCACHED * estimate.anchor.cap_bytes

    def is_wasteful(size: int) -> bool:
        kept = waste.bytes_at(size)
        return kept > 0 and estimate.bytes_at(size) + kept > most_bytes

    return replace(space, is_wasteful=is_wasteful)

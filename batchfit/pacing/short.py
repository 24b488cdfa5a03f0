"""The steps of a short trial: an ordinary one, the worst batches, another ordinary one. Longer trials go round again.

A worst batch thus meets the optimizer's state, and an ordinary one meets the cache that the worst has left.
"""

from dataclasses import dataclass

from batchfit.recording import trends
from batchfit.recording.recording import Recording

MOST_EXTRA_STEPS = 10  # twice what proves a trend
_RISING_PEAK = 0.005  # of the budget; less than that in a step cannot use up the margin soon


@dataclass(frozen=True)
class ShortPlan:
    lead: int  # ordinary steps, with an evaluation of their own, that come before all that
    worst_count: int
    steps: int

    def worst_at(self, step: int) -> int | None:
        """Which of the worst batches ends this step, if one does."""
        period = max(1, self.worst_count) + 2
        turn = (step - self.lead) % period - 1
        return turn if self.lead < step < self.steps and 0 <= turn < period - 2 else None


def plan(recording: Recording, lead: int, worst_count: int) -> ShortPlan:
    least = recording.request.steps
    if not worst_count and not recording.allocations.is_open:
        return ShortPlan(lead, 0, max(least, lead + 2))  # all steps are alike, so those that lead count too
    return ShortPlan(lead, worst_count, lead + max(least, max(1, worst_count) + 2))


def doubt(recording: Recording, planned: ShortPlan) -> str:
    """Why another step must follow the planned ones."""
    if len(recording.steps) >= planned.steps + MOST_EXTRA_STEPS:
        return ""
    if trends.is_compiling(recording):
        return "the last step compiled a new graph"
    if not recording.request.validation:
        return ""
    if recording.suspects_garbage:
        return "a reference cycle may hold memory from every step"
    if 0 < trends.growing_steps(recording) < trends.STEPS_THAT_PROVE_A_TREND:
        return "memory grew in the last step"
    # Replays judge the retries with no further steps.
    if not recording.allocations.is_open and 0 < trends.retrying_steps(recording) < trends.STEPS_THAT_PROVE_A_TREND:
        return "the allocator had to retry in the last step"
    least_rise = _RISING_PEAK * (recording.device.budget_bytes or 0)
    if not trends.growth_bytes(recording) and trends.peak_rose_by(recording, least_rise):
        return "the peak rose in the last step"
    return ""

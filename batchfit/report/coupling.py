"""The warning that accumulation changes a loss."""

from collections.abc import Iterator, Sequence

from batchfit.core.coupling import couples_samples
from batchfit.core.records import Plan
from batchfit.core.requests import TrialReply


def coupling_warnings(replies: Sequence[TrialReply], plan: Plan) -> Iterator[str]:
    by_size = {reply.trial.batch_size: reply.meetings for reply in replies if reply.trial.fits}
    if plan.accumulation_steps > 1 and couples_samples(by_size):
        yield (
            "The loss couples the samples of a batch, as in-batch negatives do, and accumulation changes it: it sees "
            f"{plan.micro_batch_size} samples at a time, not {plan.micro_batch_size * plan.accumulation_steps}. To "
            "keep the whole batch, use a cached loss (GradCache, or CachedMultipleNegativesRankingLoss) with no "
            "accumulation. If the loss is cached already, lower its mini_batch_size until the whole batch fits."
        )

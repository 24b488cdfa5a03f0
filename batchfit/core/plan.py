"""Split a global batch into micro-batch × accumulation × ranks."""

import math

from batchfit.core.errors import InputError
from batchfit.core.records import Plan
from batchfit.core.settings import positive_int

# An exact split is wasteful when it needs more than this many times the steps of a near one.
WASTEFUL_FACTOR = 2.5
NEAR_SHARE = 0.01  # by which a plan may miss its target, as documented


def plan_batches(target: int, max_size: int, world_size: int = 1) -> Plan:
    """The plan with the fewest accumulation steps that reaches ``target`` with micro-batches up to ``max_size``.

    Where the only exact split is wasteful, as for a prime, the plan is within 1% of the target instead:
    compare its ``effective_batch_size``.
    """
    target = positive_int(target, "target")
    world_size = positive_int(world_size, "world_size")
    plan = best_plan(target, positive_int(max_size, "max_size"), world_size)
    if plan is None:
        raise InputError(
            f"target={target} cannot be split evenly, or within 1%, over world_size={world_size}. "
            f"Use a multiple of {world_size}."
        )
    return plan


def best_plan(target: int, max_size: int, world_size: int = 1, min_size: int = 1, multiple_of: int = 1) -> Plan | None:
    """As ``plan_batches``, among the allowed micro-batch sizes; None if they cannot reach the target."""

    def allowed(size: int) -> bool:
        return min_size <= size <= max_size and size % multiple_of == 0

    exact = None
    if target % world_size == 0 and (size := max(filter(allowed, _divisors(target // world_size)), default=0)):
        exact = Plan(size, target // world_size // size, world_size)

    # Judging the exact split against the near one makes a plan's own micro-batch lead back to the same plan.
    per_rank = target / world_size
    most_steps = per_rank * (1 + NEAR_SHARE) / min_size
    if exact:
        most_steps = math.ceil(exact.accumulation_steps / WASTEFUL_FACTOR) - 1
    for steps in range(max(1, int(per_rank * (1 - NEAR_SHARE) / max_size)), int(most_steps) + 1):
        below = int(min(per_rank / steps, max_size)) // multiple_of * multiple_of
        near = [Plan(size, steps, world_size) for size in (below, below + multiple_of) if allowed(size)]
        closest = min(near, key=lambda plan: abs(plan.effective_batch_size - target), default=None)
        if closest and abs(closest.effective_batch_size - target) <= NEAR_SHARE * target:
            return closest
    return exact


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return small + [number // divisor for divisor in small]

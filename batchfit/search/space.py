"""The sizes that a search may try."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from batchfit.core.errors import InputError
from batchfit.core.plan import best_plan
from batchfit.core.records import Limit, Plan
from batchfit.core.settings import Settings

# Data without a length and a model whose memory ignores the batch would otherwise have no end.
LARGEST_SIZE = 1 << 30
_STRIDES = 512  # sizes nearer together than one part in so many are not told apart


@dataclass(frozen=True)
class Attempt:
    """The next trial. A validation runs the exact plan in a fresh process."""

    size: int
    reason: str = field(default="", compare=False)  # why this size, for the log
    validation: bool = False
    with_margin: bool = False
    forecast_up_to: int | None = None

    @classmethod
    def validating(cls, size: int, reason: str = "") -> Attempt:
        return cls(size, reason, validation=True, with_margin=True)


@dataclass(frozen=True)
class Space:
    settings: Settings
    floor: int
    first: int
    ceiling: int
    ceiling_reason: Limit
    max_fits: int | None = None  # stop the scaler after this many fits
    recommend_at_most: Callable[[int, Space], int] | None = None  # given the largest size that fitted
    stored_size: int | None = None  # from an earlier run: validated first, and kept if it passes
    needs_slope: bool = False  # measure a second size even if the first settles the search
    probe_share: float = 0.15  # of the predicted size: cheap, yet large enough to show the slope
    longest_reach: int = 24  # times the largest size measured; beyond it, probe first
    size_may_be_budget: bool = False  # the lines of small sizes are then flat, and probes too keep within that reach
    halvings_of: int = 0  # if set, only this size, half of it and so on are recommended
    lone_sample_length: int | None = None  # a dataset length whose last batch must not hold a single sample
    is_wasteful: Callable[[int], bool] | None = None  # whether the CPU's heap would outgrow the budget at a size

    @classmethod
    def of(cls, settings: Settings) -> Space:
        floor = settings.smallest_size
        # One sample is a special case to BatchNorm, squeeze() and torch.compile, so it is a last resort.
        space = cls(settings, floor, max(floor, 2), LARGEST_SIZE // floor * floor, Limit.MAX_SIZE)
        if settings.max_size is not None:
            space = space.below(settings.max_size, Limit.MAX_SIZE)
        if (target := settings.target_batch_size) is not None:
            whole = replace(space, ceiling=LARGEST_SIZE).plan(math.ceil(target * 1.01))
            if whole is None or space.plan(space.ceiling) is None:
                raise InputError(
                    f"target_batch_size={target} cannot be reached, even within 1%, with "
                    f"world_size={settings.world_size}, min_size={settings.min_size}, "
                    f"max_size={settings.max_size} and multiple_of={settings.multiple_of}."
                )
            space = space.below(whole.micro_batch_size, Limit.TARGET)
            # A fit below the smallest size that any plan uses would be no answer.
            floor = next(size for size in range(floor, space.ceiling + 1, space.multiple) if space.plan(size))
            space = replace(space, floor=floor, first=max(floor, 2))
        return space

    @property
    def multiple(self) -> int:
        return self.settings.multiple_of

    def below(self, ceiling: int, reason: Limit) -> Space:
        ceiling = self.snap(ceiling)
        if ceiling > self.ceiling or (ceiling == self.ceiling and self.ceiling_reason is Limit.TARGET):
            return self
        return replace(self, ceiling=ceiling, ceiling_reason=reason)

    def up_to(self, size: int, reason: Limit) -> Space:
        """For a second search, which begins at that size. Whatever the mode was, predictions lead the way."""
        settings = self.settings
        floor = self.floor
        halves = settings.mode == "power" and settings.target_batch_size is None
        auto = replace(settings, mode="auto", max_trials=None)
        return Space(auto, floor, min(size, max(floor, 2)), size, reason, halvings_of=size * halves)

    def in_multiples_of(self, multiple: int) -> Space:
        least = max(self.settings.min_size, self.floor)
        new = Space.of(replace(self.settings, multiple_of=multiple, min_size=least))
        kept = replace(self, settings=new.settings, floor=new.floor, first=new.first, ceiling=new.ceiling)
        return replace(kept, ceiling_reason=new.ceiling_reason).below(max(new.floor, self.ceiling), self.ceiling_reason)

    def snap(self, size: float) -> int:
        return int(size) // self.multiple * self.multiple

    def clip(self, size: float) -> int:
        return max(self.floor, self.snap(min(size, self.ceiling)))

    def most_to_recommend(self, largest: int) -> int:
        return min(largest, self.recommend_at_most(largest, self)) if self.recommend_at_most else largest

    def plan(self, size: int) -> Plan | None:
        """The plan that a limit of ``size`` per device leads to."""
        if size < self.floor:
            return None
        if plan_within := self.plans_for_target():
            return plan_within(size)
        return Plan(size, self.settings.accumulation_steps, self.settings.world_size)

    def plans_for_target(self) -> Callable[[int], Plan | None] | None:
        if (target := self.settings.target_batch_size) is None:
            return None
        ranks = self.settings.world_size
        return partial(best_plan, target, world_size=ranks, min_size=self.floor, multiple_of=self.multiple)

    def usable(self, limit: float) -> int | None:
        """The size to recommend when nothing above ``limit`` may be."""
        size = self._planned(limit)
        while size and self.is_wasteful and self.is_wasteful(size):
            if not (smaller := self._planned(size - 1 - size // _STRIDES)):
                break
            size = smaller
        return size

    def _planned(self, limit: float) -> int | None:
        size = self.snap(min(limit, self.ceiling))
        if self.halvings_of:
            halvings = (self.halvings_of >> times for times in range(self.halvings_of.bit_length()))
            size = self.snap(next((half for half in halvings if half <= size), 0))
        elif self.settings.target_batch_size is None and self.settings.mode != "power":
            while size - self.multiple >= max(self.floor, 2) and self.leaves_lone_sample(size):
                size -= self.multiple
        plan = self.plan(size)
        return plan.micro_batch_size if plan else None

    def leaves_lone_sample(self, size: int) -> bool:
        return self.lone_sample_length is not None and self.lone_sample_length % size == 1

    def accumulation_for(self, attempt: Attempt) -> int:
        settings = self.settings
        steps = settings.accumulation_steps
        if settings.target_batch_size is not None:
            plan = self.plan(attempt.size)
            steps = plan.accumulation_steps if plan else 2
        # Memory is the same from the second micro-batch on, so only validation runs them all.
        return steps if attempt.validation else min(steps, 2)

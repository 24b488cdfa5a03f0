"""The order of a trial's steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from batchfit.job import Job
from batchfit.meter import MOST_EXTRA_STEPS, Meter
from batchfit.workloads.feed import Feed


class Schedule:
    """An ordinary step, the worst batches, another ordinary step, then validation. Longer trials go round again.

    A worst batch thus meets the optimizer's state, and comes last in its step, when gradients are alive too.
    ``lead`` ordinary steps, with a validation of their own, come before all that.
    """

    def __init__(self, feeds: Sequence[Feed], job: Job, meter: Meter, lead: int = 0) -> None:
        self._feeds, self._job, self._meter, self._lead = feeds, job, meter, lead
        self._period = max(1, *(len(feed.worst) for feed in feeds)) + 2
        self.planned = lead + max(job.steps, self._period)
        self.most_batches = (self.planned + MOST_EXTRA_STEPS + 2) * job.accumulation_steps

    def validates_after(self, steps_done: int) -> bool:
        return steps_done in (self._lead, self.planned)

    def __iter__(self) -> Iterator[list[Any]]:
        """A batch from each feed for every micro-step, for as long as the meter wants steps."""
        job, meter = self._job, self._meter
        for step in itertools.count():
            if not meter.wants_step(self.planned):
                return
            turn = (step - self._lead) % self._period - 1
            has_worst = self._lead < step < self.planned and 0 <= turn < self._period - 2
            meter.start_step("worst" if has_worst else "ordinary")
            for micro_step in range(1, job.accumulation_steps + 1):
                meter.samples += job.size
                is_worst = has_worst and micro_step == job.accumulation_steps
                yield [feed.heavy(turn) if is_worst else feed.ordinary() for feed in self._feeds]

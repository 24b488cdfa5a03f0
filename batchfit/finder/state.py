"""The state of one search."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable

from batchfit.core.records import Trial
from batchfit.core.requests import DataFacts, Runner, TrialReply
from batchfit.core.timesheet import TimeBudget
from batchfit.report.progress import Progress, is_first_rank
from batchfit.search.space import Space


class Search:
    """An entry point makes one, and every step of the search is given it.

    It gets its runner, and the facts of the data, once those have been opened; ``exits`` closes them. A second stage,
    such as following, works on a ``branch``.
    """

    runner: Runner

    def __init__(self, space: Space) -> None:
        self.space = space
        self.facts = DataFacts()
        self.replies: list[TrialReply] = []  # of the trials that still hold
        self.refused: list[Trial] | None = None  # sizes, where a rule may be learned from that
        self.set_aside: Callable[[Trial], None] = lambda trial: None  # for the report's list of trials
        self.progress = Progress(space.settings.progress and is_first_rank())
        self.budget = TimeBudget()
        self.exits = contextlib.ExitStack()

    @property
    def trials(self) -> list[Trial]:
        return [reply.trial for reply in self.replies]

    def latest_fit(self, size: int) -> TrialReply:
        return next(reply for reply in reversed(self.replies) if reply.trial.fits and reply.trial.batch_size == size)

    def block_counts_beside(self, size: int) -> frozenset[int]:
        """What another size allocates too does not follow the size. More trials would add only chance matches."""
        others = [reply for reply in self.replies if reply.trial.fits and reply.trial.batch_size != size]
        return frozenset().union(*(reply.block_counts for reply in others[:2]))

    def refuse_latest(self) -> None:
        trial = self.replies.pop().trial
        self.refused = [*(self.refused or ()), trial]
        self.set_aside(trial)

    def branch(self, space: Space) -> Search:
        """With the same runner, and no trials yet."""
        other = copy.copy(self)
        other.space = space
        other.replies = []
        return other

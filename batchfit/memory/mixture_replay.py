"""Replays of a mixture of ranges. Every one of its steps fills the memory, each in a shape of its own."""

import itertools

from batchfit.memory.longer_run import LongerRun
from batchfit.memory.replay import MOST_REQUESTS, Replays
from batchfit.report import messages

_RUNS, _LEAST_RUNS = 16, 8
_STEP_DOWN = 0.96


class MixtureReplays(Replays):
    """The runs do without the margin. They sample a long run's steps, and the margin is left for the rest."""

    def objection(self) -> str | None:
        done = self._runs_survived(self._trace.size)
        if done is not None and done < _RUNS:
            self.warning = messages.PARTLY_REPLAYED.format(done=done, planned=_RUNS)
        return messages.FRAGMENTS if done is None or not self._trial_fits_budget else None

    def forecast(self, most: int) -> int | None:
        if False not in self._orders:  # its steps can be reordered, but not scaled
            return None
        sizes = (int(self._trace.size * _STEP_DOWN**times) for times in itertools.count(1))
        tried = itertools.takewhile(lambda size: size > most // 3, sizes)
        return next((size for size in tried if self._runs_survived(size)), None)

    def _runs_survived(self, size: int) -> int | None:
        """None if one of them runs out of memory."""
        self._requests = 0
        for seed in range(_RUNS):
            if seed >= _LEAST_RUNS and self._requests > MOST_REQUESTS:
                return seed
            run = LongerRun(self._trace, *self._shapes, size, seed, moves_first=seed % 2 == 1)
            if not self._served(run.events(), self._room.budget_bytes - self._room.margin_bytes):
                return None
        return _RUNS

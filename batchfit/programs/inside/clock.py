"""A trial's time, counted from its first step, and without scans and compilations, which no fast-forward shortens."""

import time

from batchfit.pacing.time_spent import TimeSpent


class Clock:
    def __init__(self, limit: float, most: float) -> None:
        self.limit = limit
        self._most = most
        self.seconds = 0.0
        self._last: float | None = None

    @property
    def spent(self) -> TimeSpent:
        return TimeSpent(self.seconds, self.limit, self._most)

    def tick(self) -> None:
        now = time.monotonic()
        self.seconds += now - (self._last or now)
        self._last = now

    def pause(self) -> None:
        """Until the next tick."""
        self._last = None

"""A trial's time, counted from its first step, and without scans and compilations, which no fast-forward shortens."""

import time


class Clock:
    def __init__(self, limit: float) -> None:
        self.limit, self.spent = limit, 0.0
        self._last: float | None = None

    def tick(self) -> float:
        now = time.monotonic()
        self.spent, self._last = self.spent + now - (self._last or now), now
        return self.spent

    def pause(self) -> None:
        """Until the next tick."""
        self._last = None

    def is_before(self, share: float) -> bool:
        return self.spent < share * self.limit

    @property
    def left(self) -> float:
        return self.limit - self.spent

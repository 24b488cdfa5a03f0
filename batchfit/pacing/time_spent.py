"""How time enters the pacing."""

from typing import NamedTuple


class TimeSpent(NamedTuple):
    seconds: float
    limit: float

    @property
    def left(self) -> float:
        return self.limit - self.seconds

    def is_before(self, share: float) -> bool:
        return self.seconds < share * self.limit

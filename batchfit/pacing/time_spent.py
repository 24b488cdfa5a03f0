"""How time enters the pacing."""

from typing import NamedTuple


class TimeSpent(NamedTuple):
    seconds: float
    limit: float
    most: float = 0.0  # for what a validated answer needs, if that is more than twice the limit

    @property
    def left(self) -> float:
        return self.limit - self.seconds

    def is_before(self, share: float) -> bool:
        return self.seconds < share * self.limit

    def has_overtime(self, share: float = 1.0) -> bool:
        return self.seconds < share * max(2 * self.limit, self.most)

"""A cost that rises as a loop goes on. If it follows an iterator or a list, and no count, a jump leaves it behind."""

import statistics
from collections import deque
from dataclasses import dataclass, field

_LEAST_RISES = 4
_GAPS_TO_WAIT = 3  # for a further rise; the last one may have been at a cap
_LANDING = 4  # turns after a jump, in which a rise is the jump's doing
_RECORDS_IN_A_CLIMB = 10  # chance takes thousands of draws to set as many
_BACK_DOWN = 0.9  # of the top


@dataclass
class Climbs:
    """A cost that has climbed and come down again, as a cyclic schedule's does, can have a higher top anywhere."""

    has_come_down: bool = False
    _latest: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    _top: float = 0.0
    _records: int = 0

    def add_turn(self, cost: float) -> None:
        self._latest.append(cost)
        level = statistics.median_low(self._latest)  # one heavy step is no climb
        if level < _BACK_DOWN * self._top:
            self.has_come_down |= self._records >= _RECORDS_IN_A_CLIMB
            self._top = 0.0
            self._records = 0
        self._records += level > self._top
        self._top = max(self._top, level)


@dataclass
class Ramp:
    """Its turns are those that a scout has run."""

    is_left_behind: bool = False
    _rises: list[int] = field(default_factory=list)  # before the first jump that should have brought one
    _is_settled: bool = False
    _skipped: int = 0
    _skipped_at_rise: int = 0
    _landed_at: int = 0

    def add_turn(self, turns: int, skipped: int, has_risen: bool, has_fallen: bool) -> None:
        if skipped != self._skipped:
            self._skipped = skipped
            self._landed_at = turns
        self._is_settled |= has_fallen and not skipped  # then it varies, and does not just rise
        if not has_risen or self._is_settled:
            return
        if skipped and turns - self._landed_at < _LANDING:
            self._is_settled = True
        elif self.is_in_doubt(turns):
            self._is_settled = self.is_left_behind = True
        else:
            self._rises.append(turns)
            self._skipped_at_rise = skipped

    def is_in_doubt(self, turns: int) -> bool:
        """Jumps have brought no rise, and only walking on can tell whether it has ended."""
        if self._is_settled or len(self._rises) < _LEAST_RISES:
            return False
        gap = self._rises[-1] - self._rises[-2]
        return self._skipped - self._skipped_at_rise > gap and turns < self._rises[-1] + _GAPS_TO_WAIT * gap

"""A cost that rises as a loop goes on. If it follows an iterator or a list, and no count, a jump leaves it behind."""

from dataclasses import dataclass, field

_LEAST_RISES = 4
_GAPS_TO_WAIT = 3  # for a further rise; the last one may have been at a cap
_LANDING = 4  # turns after a jump, in which a rise is the jump's doing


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

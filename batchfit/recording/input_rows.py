"""Evaluation that takes the steps' own shape, and was last met before they grew. It may well come round again."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

_STEPS_IN_A_STAGE = 3  # fewer may be worst batches, or a long step now and then
_SAME = 1.02


@dataclass
class InputRows:
    """A row is an input without its first axis, and so is the same for small batches and full ones. Keys are calls."""

    _latest: dict[str, deque[tuple[int, ...]]] = field(default_factory=dict)
    _widest_stage: Counter[str] = field(default_factory=Counter)
    _followed: dict[str, set[str]] = field(default_factory=dict)  # the training calls whose row it has always had
    _widest_evaluated: Counter[str] = field(default_factory=Counter)

    def add_training(self, call: str, row: tuple[int, ...]) -> None:
        latest = self._latest.setdefault(call, deque(maxlen=_STEPS_IN_A_STAGE))
        latest.append(row)
        if len(latest) == _STEPS_IN_A_STAGE:
            self._widest_stage[call] = max(self._widest_stage[call], min(map(math.prod, latest)))

    def add_evaluation(self, call: str, row: tuple[int, ...]) -> None:
        """Of a full batch. One that comes before the first steps says nothing of later ones."""
        if not self._widest_stage:
            return
        alike = {name for name, latest in self._latest.items() if latest[-1] == row}
        self._followed[call] = alike & self._followed.get(call, alike)
        self._widest_evaluated[call] = max(self._widest_evaluated[call], math.prod(row))

    def outgrown(self) -> dict[str, float]:
        """By how many times the steps' rows have outgrown each such call's."""
        growth = {
            call: max(self._widest_stage[name] for name in followed) / max(1, self._widest_evaluated[call])
            for call, followed in self._followed.items()
            if followed
        }
        return {call: times for call, times in growth.items() if times > _SAME}

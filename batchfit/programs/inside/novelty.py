"""What a run does for the first time, or larger than before, and whether it has done so with full batches."""

from collections.abc import Callable

from batchfit.programs.records import Mark, Position

_SAME = 1.01
WIDTH, MEMORY = "width of ", "memory in "


class Novelty:
    def __init__(self, known: dict[str, Mark], locate: Callable[[], tuple[dict[str, Position], int]]) -> None:
        self.count = 0  # of those that call for a new proof
        self.awaited = dict(known)  # earlier trials' marks, until this one has met them with full batches
        self._known, self._locate = known, locate
        self._marks: dict[str, Mark] = {}
        self._seen: dict[bool, dict[str, float]] = {True: {}, False: {}}  # with full batches, and with small ones

    def note(self, key: str, magnitude: float, is_full: bool, where: str = "", proves: bool = True) -> bool:
        """Whether it is a record."""
        seen = self._seen[is_full]
        if magnitude <= _SAME * seen.get(key, 0):
            return False
        before, seen[key] = max(one.get(key, 0) for one in self._seen.values()), magnitude
        known = self._known.get(key)
        will_grow = known is not None and known.magnitude > _SAME * magnitude
        if is_full and not will_grow:
            self.awaited.pop(key, None)
        if magnitude <= _SAME * before:
            return False
        self._marks[key] = Mark(magnitude, *self._locate(), where)
        self.count += proves and not (before and will_grow)
        return True

    def lacks_width(self, key: str) -> bool:
        """Whether small batches have had larger inputs there than any full batch."""
        return self._seen[False].get(key, 0) > _SAME * self._seen[True].get(key, float("inf"))

    def unproved(self) -> dict[str, Mark]:
        """Met in this trial with small batches only."""
        full, small = self._seen[True], self._seen[False]
        keys = [key for key in small if (self.lacks_width(key) if key.startswith(WIDTH) else key not in full)]
        return {key: self._marks[key] for key in keys if self._marks[key].where}

    def outgrown(self) -> list[Mark]:
        """Inputs that an earlier trial saw larger than this one's full batches had them."""
        return [mark for key, mark in self.awaited.items() if key.startswith(WIDTH) and key in self._seen[True]]

    def marks_to_hand_on(self) -> dict[str, Mark]:
        """An earlier mark that led here stays: it is where the event happens first."""
        return {key: mark for key, mark in self._marks.items() if key not in self._known} | self.unproved()

"""What a run does for the first time, or larger than before, and whether it has done so with full batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchfit.recording.learned import Mark

_SAME = 1.01  # a magnitude within 1% of an earlier one is no record, or a slow rise would be proved at every step
_SURPRISING = 1.25  # times the widest input that earlier trials had; the padding of their batches explains less
WIDTH, MEMORY, COST = "width of ", "memory in ", "cost of a turn in "


@dataclass
class Novelty:
    """A key names a line, a call or a lasting change, and its magnitude is the largest seen so far."""

    known: dict[str, Mark] = field(default_factory=dict)  # earlier trials' marks
    awaited: dict[str, Mark] = field(default_factory=dict)  # of those, what this one has yet to meet with full batches
    count: int = 0  # of the records that call for a new proof
    proved_count: int = 0  # of those, for which the proof has been called
    marks: dict[str, Mark] = field(default_factory=dict)
    at_full_size: dict[str, float] = field(default_factory=dict)
    with_small_batches: dict[str, float] = field(default_factory=dict)
    first_widths: dict[str, float] = field(default_factory=dict)  # with full batches

    def is_news(self, key: str, magnitude: float, is_full: bool) -> bool:
        seen = self.at_full_size if is_full else self.with_small_batches
        return magnitude > _SAME * seen.get(key, 0)

    def add(self, key: str, mark: Mark, is_full: bool, proves: bool) -> bool:
        """Takes what ``is_news``. True if it is a record with batches of either kind."""
        before = max(self.at_full_size.get(key, 0), self.with_small_batches.get(key, 0))
        seen = self.at_full_size if is_full else self.with_small_batches
        seen[key] = mark.magnitude
        if is_full and key.startswith(WIDTH) and mark.where:
            self.first_widths.setdefault(key, mark.magnitude)
        will_grow = key in self.known and self.known[key].magnitude > _SAME * mark.magnitude
        if is_full and not will_grow:
            self.awaited.pop(key, None)
        if mark.magnitude <= _SAME * before:
            return False
        self.marks[key] = mark
        if proves and not (before and will_grow):
            self.count += 1
        return True

    def meet(self, key: str, magnitude: float) -> None:
        """With a full batch. It can only prove what is known of that key, and is no news itself."""
        if key in self.at_full_size:
            self.at_full_size[key] = max(magnitude, self.at_full_size[key])
        if key in self.awaited and self.awaited[key].magnitude <= _SAME * magnitude:
            del self.awaited[key]

    def lacks_width(self, key: str) -> bool:
        """Whether small batches have had larger inputs there than any full batch."""
        return self.with_small_batches.get(key, 0) > _SAME * self.at_full_size.get(key, math.inf)

    def lacks_first_width(self, key: str) -> bool:
        """The same of an earlier trial's first steps, which had the worst batch."""
        mark = self.awaited.get(key)
        return mark is not None and not mark.excess and key in self.at_full_size

    def unproved(self) -> dict[str, Mark]:
        """Met in this trial with small batches only."""
        widths = [key for key in self.with_small_batches if key.startswith(WIDTH)]
        others = [key for key in self.with_small_batches if not key.startswith(WIDTH)]
        keys = [*filter(self.lacks_width, widths), *(key for key in others if key not in self.at_full_size)]
        return {key: self.marks[key] for key in keys if self.marks[key].where}

    def widths(self) -> dict[str, float]:
        return {key: self.at_full_size[key] for key in self.first_widths}

    def surprises(self, widths_before: Mapping[str, float]) -> dict[str, float]:
        """Inputs that came to be far wider than those, and by how many times.

        One that was wider from the start follows the size, as a matrix of pairs does.
        """
        return {
            key: self.at_full_size[key] / before
            for key, before in widths_before.items()
            if self.first_widths.get(key, math.inf) <= _SAME * before and self.at_full_size[key] > _SURPRISING * before
        }

    def marks_to_hand_on(self) -> dict[str, Mark]:
        """An earlier mark that led here stays: it is where the event happens first."""
        return {key: mark for key, mark in self.marks.items() if key not in self.known} | self.unproved()

"""How long a trial goes on scanning, where each pass of a loop reads other data than the one before."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Rereading:
    """The same data made anew is worth only a little time. Shards that differ get as much as one whole scan."""

    scan_seconds: float
    seconds_for_like_data: float
    free_times: int = 0  # however long they take
    has_shards: bool = False
    has_missed_pass: bool = False
    _times: int = 0
    _seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self._times += 1
        self._seconds += seconds

    def claim_pass(self) -> bool:
        """Whether that pass is to be scanned. If not, it counts as missed."""
        most_seconds = self.scan_seconds if self.has_shards else self.seconds_for_like_data
        has_time = self._times < self.free_times or self._seconds < most_seconds
        self.has_missed_pass |= not has_time
        return has_time

    def leaves_shards_unread(self, has_skipped_pass: bool) -> bool:
        return self.has_shards and (self.has_missed_pass or has_skipped_pass)


def are_shards(top_weights: Iterable[float]) -> bool:
    """By each pass's heaviest sample, where that is known. Under a schedule, none would be lighter."""
    return any(later < earlier for earlier, later in itertools.pairwise(filter(None, top_weights)))

"""Read ready-made batches, whose samples cannot be chosen, for as long as that can show a larger one."""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from batchfit.data.one_shot import has_kept_enough
from batchfit.data.scan_clock import ScanClock

COUNTING_SECONDS = 10.0  # data of one shape is read for so long if only its end can tell its length
_LEAST_ALIKE = 100  # batches, to count as having one shape


class ReadingEnd(Enum):
    WHOLE = auto()
    ONE_SHAPE = auto()
    ENOUGH = auto()  # as many as were asked for
    OVERDUE = auto()


def read_batches(
    batches: Iterable[object], add: Callable[[object], bool], clock: ScanClock, most: float, needs_end: bool = False
) -> ReadingEnd:
    """``add`` takes each batch, and says whether all have been alike so far."""
    for count, batch in enumerate(batches, 1):
        are_alike = add(batch)
        clock.report(count, None, "batches")
        if count >= most:
            return ReadingEnd.ENOUGH
        is_overdue = clock.is_over or has_kept_enough()
        shows_one_shape = are_alike and count >= _LEAST_ALIKE and (is_overdue or clock.seconds > COUNTING_SECONDS)
        if shows_one_shape and not needs_end:
            return ReadingEnd.ONE_SHAPE
        if is_overdue:
            return ReadingEnd.OVERDUE
    return ReadingEnd.WHOLE

"""How long a scan may take, and what it says meanwhile."""

import time

from batchfit.core import scan_progress
from batchfit.core.settings import AUTOMATIC_SCAN_SECONDS

_SHARE_OF_RUN = 0.05
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 5.0, 20.0


class ScanClock:
    """Made as a scan begins. Without ``seconds``, its limit rises if the real run turns out to be long."""

    def __init__(self, name: str, seconds: float | None, epochs: float | None = None) -> None:
        self.limit = seconds or AUTOMATIC_SCAN_SECONDS
        self.is_automatic = seconds is None
        self._name = name
        self._epochs = epochs or 1.0
        self._started = time.monotonic()
        self._next_report = _FIRST_REPORT_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_over(self) -> bool:
        return self.seconds > self.limit

    def after(self, seconds: float) -> float:
        """What the clock will show that much later, or its limit."""
        return min(self.limit, self.seconds + seconds)

    def note_epoch(self, reading_seconds: float) -> None:
        """The real run takes at least as long as its loader needs to read the data in every epoch."""
        if self.is_automatic:
            self.limit = max(AUTOMATIC_SCAN_SECONDS, _SHARE_OF_RUN * self._epochs * reading_seconds)

    def report(self, read: int, whole: int | None, what: str = "samples", is_due: bool = False) -> None:
        if is_due or self.seconds >= self._next_report:
            self._next_report = self.seconds + _REPORT_SECONDS
            count = f"{read:,} of {whole:,}" if whole else f"{read:,}"
            spent = f"{self.seconds:.0f} s of at most {self.limit:.0f}"
            scan_progress.report(f"scanning {self._name}: {count} {what} ({spent})")

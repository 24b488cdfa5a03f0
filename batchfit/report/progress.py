"""Show what a search is doing, on standard error."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from batchfit.core.records import Trial
from batchfit.core.units import format_bytes
from batchfit.report.text import not_validated


def is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


class Progress:
    """A spinner on a terminal; one line for each finished trial everywhere."""

    def __init__(self, enabled: bool) -> None:
        self._console = None
        if enabled:
            from rich.console import Console

            self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
            self._console.on_broken_pipe = lambda: None  # it would end the process

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        if self._console is None or not self._console.is_terminal:
            yield
            return
        from rich.text import Text

        with self._console.status(Text(f"batchfit: {activity}")):
            yield

    def say(self, text: str, style: str | None = None) -> None:
        if self._console is not None:
            with contextlib.suppress(OSError, ValueError):  # progress is not worth the search
                self._console.print(f"batchfit: {text}", style=style)

    def warn(self, unseen: Sequence[str], warnings: Sequence[str]) -> None:
        if unseen:
            self.say(not_validated(unseen), "bold yellow")
        for warning in warnings:
            if warning not in unseen:
                self.say(f"warning: {warning}", "yellow")

    def trial_done(self, trial: Trial) -> None:
        kind = "validation at" if trial.validation else "size"
        peak = f", peak {format_bytes(trial.peak_bytes)}" if trial.fits and trial.peak_bytes else ""
        self.say(
            f"{kind} {trial.batch_size}: {trial.outcome}{peak} ({trial.seconds:.1f} s)", None if trial.fits else "dim"
        )

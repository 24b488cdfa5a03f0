"""What a timing measured."""

from dataclasses import replace

from batchfit.core.requests import Stretch, Timed
from batchfit.recording.stretches import LEAST_STRETCHES, Stretches


def timed_of(recorded: Stretches) -> Timed | None:
    stretches = [lap.stretch for lap in recorded.kept_for("measured")]
    if len(stretches) < LEAST_STRETCHES:  # the run ended early, so the warm-up counts too
        stretches = [*(lap.stretch for lap in recorded.kept_for("warm-up")), *stretches]
    for lap in recorded.kept_for("device alone"):
        stretches = [_without_overlap(stretch, lap.stretch) for stretch in stretches]
    return Timed(tuple(stretches), recorded.loader_workers > 0) if stretches else None


def _without_overlap(stretch: Stretch, alone: Stretch) -> Stretch:
    """The device may have been at work while the host waited for the loader."""
    device_seconds = stretch.samples * (alone.seconds - alone.loader_seconds) / alone.samples
    return replace(stretch, loader_seconds=min(stretch.loader_seconds, max(0.0, stretch.seconds - device_seconds)))

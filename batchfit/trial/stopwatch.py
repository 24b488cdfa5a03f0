"""Time a run's steps."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from batchfit.core.requests import Stretch
from batchfit.devices.base import Device
from batchfit.pacing.timed import NextStretch, next_stretch
from batchfit.recording.stretches import Lap, Stretches

_MOST_COMPILING_STRETCHES = 20  # a run that goes on compiling after that many does so in earnest, and that is its speed


class Stopwatch:
    """Records stretch after stretch, for as long as the pacing wants them.

    Whoever serves the batches wraps each fetch in ``fetching``, and calls ``end_step``. It waits for the device only
    between stretches, so that the host runs ahead of it as in the real run.
    """

    def __init__(self, device: Device, recorded: Stretches, any_rank: Callable[[bool], bool] = bool) -> None:
        self._device = device
        self._recorded = recorded
        self._any_rank = any_rank
        self._has_compiled = False
        self._paused_at: float | None = None
        self._gauge: Callable[[], float] | None = None
        self._machine_speed = 0.0  # as the stretch began
        self._start_stretch()

    @property
    def is_done(self) -> bool:
        return self._wanted is None

    def see_loader(self, loader: object) -> None:
        recorded = self._recorded
        recorded.loader_workers = max(recorded.loader_workers, getattr(loader, "num_workers", 0))
        recorded.queued_batches = recorded.loader_workers * (getattr(loader, "prefetch_factor", None) or 2)

    def on_compilation(self) -> None:
        self._has_compiled = True

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        if self._paused_at is not None:
            self._started += time.perf_counter() - self._paused_at
            self._paused_at = None
        started = time.perf_counter()
        try:
            yield
        finally:
            self._loader_seconds += time.perf_counter() - started

    def pause(self) -> None:
        """Until the next fetch. If a step ends before that, the time was the step's after all."""
        if self._paused_at is None:
            self._device.finish_step()
            self._paused_at = time.perf_counter()

    def end_step(self, samples: int) -> None:
        if (wanted := self._wanted) is None:
            return
        self._paused_at = None
        self._samples += samples
        self._steps += 1
        if self._steps == wanted.steps or wanted.purpose == "device alone" or self._device.is_lazy:
            self._device.finish_step()
        if self._steps == wanted.steps:
            self._end_stretch(wanted)
            self._start_stretch()

    def _start_stretch(self) -> None:
        self._wanted = next_stretch(self._recorded, self._device.runs_ahead, self._any_rank)
        # Loader workers would slow the gauge, and by more at some sizes than at others.
        if self._wanted and self._wanted.purpose == "measured" and not (self._gauge or self._recorded.loader_workers):
            self._gauge = self._device.speed_gauge()
            self._machine_speed = self._gauge() if self._gauge else 0.0
        self._steps = 0
        self._samples = 0
        self._loader_seconds = 0.0
        self._started: float = time.perf_counter()

    def _end_stretch(self, wanted: NextStretch) -> None:
        seconds = time.perf_counter() - self._started
        machine_speed = None
        if self._gauge:
            after = self._gauge()
            machine_speed = math.sqrt(self._machine_speed * after)
            self._machine_speed = after
        laps = self._recorded.laps
        is_left_out = (
            self._any_rank(self._has_compiled) and sum(lap.has_compiled for lap in laps) <= _MOST_COMPILING_STRETCHES
        )
        self._has_compiled = False
        laps.append(Lap(*wanted, Stretch(self._samples, seconds, self._loader_seconds, machine_speed), is_left_out))

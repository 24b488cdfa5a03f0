"""Time a run's steps, once they have warmed up."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

from batchfit.core.requests import Stretch, Timed
from batchfit.devices.base import Device
from batchfit.trial.gauge import Gauge

MOST_STEPS = 10_000
_LEAST_SECONDS, _SLOW_SECONDS = 0.25, 1.5  # of a stretch
_MOST_STRETCH_STEPS = 1024
_STRETCHES, _SLOW_STRETCHES = 5, 3
_MOST_WARM_UP_SECONDS = 10.0
_MOST_COMPILING_STRETCHES = 20


class Stopwatch:
    """It waits for the device only between stretches, so that the host runs ahead of it as in the real run.

    Ranks vote on every decision, since they must stop after the same step.
    """

    def __init__(self, device: Device, any_rank: Callable[[bool], bool] = bool) -> None:
        self.is_done = False
        self._device, self._any_rank = device, any_rank
        self._workers = self._queued_batches = self._compiling_stretches = 0
        self._steps_left = self._samples = 0  # of this stretch
        self._started = self._loader_seconds = 0.0
        self._warm_up: list[Stretch] = []
        self._stretches: list[Stretch] = []
        self._paused_at: float | None = None
        self._has_compiled, self._waits_for_each_step = False, device.is_lazy
        self._plan = self._stretch_lengths()
        self._start(next(self._plan))

    def see_loader(self, loader: object) -> None:
        self._workers = max(self._workers, getattr(loader, "num_workers", 0))
        self._queued_batches = self._workers * (getattr(loader, "prefetch_factor", None) or 2)

    def on_compilation(self) -> None:
        self._has_compiled = True

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        self._resume()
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
        self._paused_at, self._samples, self._steps_left = None, self._samples + samples, self._steps_left - 1
        if self._waits_for_each_step or not self._steps_left:
            self._device.finish_step()
        if not self._steps_left:
            stretch = Stretch(self._samples, time.perf_counter() - self._started, self._loader_seconds)
            try:
                self._start(self._plan.send(stretch))
            except StopIteration:
                self.is_done = True

    def timed(self) -> Timed | None:
        """Of a run that ended early, the warm-up counts too."""
        is_enough = len(self._stretches) >= _SLOW_STRETCHES
        stretches = self._stretches if is_enough else [*self._warm_up, *self._stretches]
        return Timed(tuple(stretches), self._workers > 0) if stretches else None

    def _start(self, steps: int) -> None:
        self._steps_left, self._samples, self._loader_seconds, self._started = steps, 0, 0.0, time.perf_counter()

    def _resume(self) -> None:
        if self._paused_at is not None:
            self._started += time.perf_counter() - self._paused_at
            self._paused_at = None

    def _stretch_lengths(self) -> Generator[int, Stretch, None]:
        yield 1  # which builds the optimizer's state and starts the loader
        self._has_compiled = False
        # Workers deliver in turn, so a stretch waits for each equally often.
        steps, queue_is_used = self._agreed(max(1, self._workers)), 0
        while True:
            self._warm_up.append(stretch := (yield from self._without_compiling(steps)))
            queue_is_used += steps
            has_time = sum(one.seconds for one in self._warm_up) < _MOST_WARM_UP_SECONDS
            if self._any_rank(stretch.seconds < _LEAST_SECONDS) and 2 * steps <= _MOST_STRETCH_STEPS:
                steps *= 2
            elif not self._any_rank(queue_is_used < self._queued_batches and has_time):
                break
        # Loader workers would slow the gauge, and by more at some sizes than at others.
        gauge = Gauge() if self._device.spec.kind == "cpu" and not self._workers else None
        before = gauge.read() if gauge else 0.0
        for _ in range(_SLOW_STRETCHES if self._any_rank(stretch.seconds > _SLOW_SECONDS) else _STRETCHES):
            stretch = yield from self._without_compiling(steps)
            if gauge:
                after = gauge.read()
                stretch, before = replace(stretch, machine_speed=math.sqrt(before * after)), after
            self._stretches.append(stretch)
        if self._device.spec.kind != "cpu":
            # The device may have been at work while the host waited for the loader. This shows how long it needs.
            self._waits_for_each_step = True
            alone = yield steps
            per_sample = (alone.seconds - alone.loader_seconds) / alone.samples
            self._stretches = [
                replace(one, loader_seconds=min(one.loader_seconds, max(0.0, one.seconds - per_sample * one.samples)))
                for one in self._stretches
            ]

    def _without_compiling(self, steps: int) -> Generator[int, Stretch, Stretch]:
        while True:
            stretch = yield steps
            has_compiled, self._has_compiled = self._any_rank(self._has_compiled), False
            self._compiling_stretches += has_compiled
            if not has_compiled or self._compiling_stretches > _MOST_COMPILING_STRETCHES:
                return stretch

    def _agreed(self, count: int) -> int:
        """The largest of the ranks' counts."""
        agreed = 1
        while self._any_rank(agreed < count):
            agreed += 1
        return agreed

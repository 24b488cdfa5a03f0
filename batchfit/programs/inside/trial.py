"""One process's part in a trial: open the device that the program picks, cap it, and stop in time."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils.data import get_worker_info

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.core.settings import MIN_STEPS
from batchfit.devices import BACKENDS
from batchfit.devices.base import DeviceSpec
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.named_numbers import NamedNumbers
from batchfit.programs.inside.opening import full_name, open_unnoticed
from batchfit.programs.inside.pace import Pace, world_size
from batchfit.programs.inside.preparation import Preparation
from batchfit.programs.inside.ranges import Ranges
from batchfit.programs.inside.recorder import ProgramRecorder
from batchfit.programs.inside.stops import Stops
from batchfit.programs.inside.summary import Summary
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Inputs, Learned, Order
from batchfit.programs.source_lines import Reach, Source
from batchfit.protection.saved_series import SavedSeries
from batchfit.protection.view import View
from batchfit.report import programs as prose
from batchfit.trial.control import Control, no_skipped_steps
from batchfit.trial.failures import classify
from batchfit.trial.wrapping import wrapped

_BEAT_SECONDS = 0.5
# With no time_budget given, a validation may take this share of the real run, up to that many seconds.
_SHARE_OF_RUN, _MOST_SECONDS = 0.05, 300.0
_OVERTIME = 2  # times its limit, for a trial that has yet to prove its steps, or to get where the scout did


class ProgramTrial:
    def __init__(
        self,
        order: Order,
        mailbox: Mailbox,
        view: View,
        tracer: LineTracer,
        preparation: Preparation,
        inputs: Callable[[], Inputs],
    ) -> None:
        self._order, self._mailbox, self._tracer, self._inputs = order, mailbox, tracer, inputs
        self._stops = Stops(view, tracer)
        self._view = view
        self._series: SavedSeries | None = None
        self._stopped_at = ""
        self._preparation = preparation
        self._recorder = recorder = ProgramRecorder(self, tracer, self._beat)
        numbers = NamedNumbers(inputs)
        self._pace = pace = Pace(order, recorder, mailbox, self._on_turn, self._has_waiting_branch, numbers)
        self._learned = Learned(scans=dict(order.learned.scans))
        self._loaders = Loaders(order, self._learned, pace, recorder, tracer, lambda: self._beat(True))
        self._summary = Summary(order, self._learned, pace, recorder, self._loaders, tracer)
        self._beaten = (0.0, False)
        self._finishing, self._has_finished, self._must_stop = threading.Lock(), False, False
        self._own_fraction: float | None = None
        self._is_capping = False
        recorder.counts_optimizer_steps = order.scouts or order.learned.has_optimizer
        tracer.on_new_line, tracer.range_makers = self._on_new_line, Ranges(pace, recorder, tracer).makers
        self._loaders.install()
        self._for_life = contextlib.ExitStack()
        self._for_life.enter_context(recorder.watching())
        self._for_life.enter_context(no_skipped_steps())
        self._for_life.enter_context(wrapped(torch.nn.Module, "cuda", self._on_cuda))
        self._for_life.enter_context(
            wrapped(torch.cuda, "set_per_process_memory_fraction", self._on_fraction, self._apply_fraction)
        )

    @property
    def has_begun(self) -> bool:
        return bool(self._summary.device or self._recorder.work or self._recorder.is_paused)

    @property
    def on_cpu(self) -> bool:
        return self._summary.device is not None and self._summary.device.spec.kind == "cpu"

    def leave(self) -> None:
        """In a forked helper."""
        self._recorder.is_paused = self._has_finished = True
        self._tracer.stop()

    def on_device(self, device: torch.device, runs: bool) -> None:
        summary, wanted = self._summary, self._order.learned.device
        if device.type not in BACKENDS or (device.type == "cpu" and not runs):
            return
        if get_worker_info() is not None:
            return self.leave()
        name = full_name(device)
        if runs:
            summary.devices_used.add(name)
        is_wanted = wanted in (None, name, device.type)
        if is_wanted and (summary.device is None or (self.on_cpu and name != "cpu")):
            self._open(name)

    def on_call(self, site: str, where: str) -> None:
        self._stops.note_work()
        self._pace.on_call(site, where)
        self._pace.clock.tick()
        self._on_turn()

    def on_input(self, site: str, where: str, shape: tuple[int, ...]) -> None:
        self._pace.on_input(site, where, shape)

    def on_lasting_change(self, what: str, count: int) -> None:
        self._pace.on_lasting_change(what, count)

    def on_pause_between_steps(self, rise_bytes: int, peak_bytes: int) -> None:
        self._pace.on_pause_between_steps(rise_bytes, peak_bytes)

    def on_step(self) -> None:
        self._summary.world_size = max(self._summary.world_size, world_size())
        self._preparation.end()
        self._bound_scratch()
        if len(self._recorder.recording.steps) == 1:
            self._cap()  # the program may have changed the allocator's settings
        self._follow_budget()
        if not self._recorder.has_small_batches and self._recorder.slices_backward:
            self._recorder.measure_models()

    def on_error(self, error: BaseException) -> None:
        """Also one that the program goes on to catch: a size that needs that is no fit."""
        if self._has_finished or isinstance(error, (StopIteration, GeneratorExit, KeyError, AttributeError)):
            return
        self._recorder.unwind()
        if isinstance(error, SystemExit):
            self._summary.exit_status = error.code
        elif isinstance(error, (RuntimeError, MemoryError)):
            self.lift_cap()
            failure = classify(error, self.on_cpu)
            if failure.outcome not in (Outcome.ERROR, Outcome.TOO_SMALL) and not failure.ambiguous:
                self.halt(failure)
            self._cap()

    def lift_cap(self) -> None:
        """Describing an error needs memory too."""
        if self._summary.device and self.on_cpu:
            self._summary.device.cap(None)

    def halt(self, failure: Failure | None = None) -> None:
        """Reports, and waits for the caller to end the process: a launcher would take an exit for a crash."""
        self.finish(failure, was_stopped=True)
        self._mailbox.post("halt", failure is not None)
        while True:
            time.sleep(1)

    def halt_if_only_stopped(self, error: BaseException, failure: Failure) -> None:
        """A program that has done its work, and then fails for a write that was held back, has shown its size."""
        if failure.is_fatal and (stop := self._stops.past_work(error, failure)):
            self._stopped_at = stop.place if stop.leaves_work_unseen else ""
            self.finish(was_stopped=stop.leaves_work_unseen)
            self.halt()

    def stop_from_another_thread(self) -> None:
        if self._must_stop and self._recorder.work:  # the main thread waits for a rank that has halted
            self.finish(was_stopped=True)
        self._must_stop = True

    def finish(self, failure: Failure | None = None, was_stopped: bool = False) -> None:
        with self._finishing:
            if self._has_finished:
                return
            self.leave()
            self.lift_cap()
            with contextlib.suppress(RuntimeError):  # a ruined context refuses
                self._follow_budget()
            self._beat(True)
            report = self._summary.report(failure, was_stopped, self._inputs())
            prepared = self._preparation.seconds, self._preparation.ended_at
            self._mailbox.post("report", replace(report, prepared=prepared, stopped_at=self._stopped_at))

    def _bound_scratch(self) -> None:
        self._series = self._series or SavedSeries(self._view)
        if not self._order.learned.keeps_every_file and self._series.merge_if_due():
            self._mailbox.post("merged")

    def _open(self, name: str) -> None:
        order, summary, recorder = self._order, self._summary, self._recorder
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size())
        if world_size() > ranks_here:
            self.halt(Failure(Outcome.ERROR, prose.SEVERAL_MACHINES, bad_input=True))
        recorder.is_paused = True
        try:
            self.lift_cap()
            spec = DeviceSpec(name, order.settings.limit_bytes, order.caller, ranks_here)
            summary.device = device = open_unnoticed(spec)
            if not order.request.validation and order.settings.mode != "auto":
                device.prefer_repeatable()  # for bisection; a prediction needs the real run's allocator
            device.set_baseline()
            summary.control = Control(device, order.request, bool)
            recorder.attach(device, order.request.validation or bool(order.request.forecast_up_to))
        finally:
            recorder.is_paused = False
        self._apply_fraction()

    def _cap(self) -> None:
        control = self._summary.control
        # A scout cannot know that the CPU is not just where a model is tried before it moves.
        if control and not (self.on_cpu and self._order.learned.device is None):
            self._is_capping = True
            control.cap()
            self._is_capping = False
        elif control and self._summary.device:
            control.budget_bytes = self._summary.device.budget_bytes()
            control.cap_bytes = int((control.budget_bytes or 0) * (1 - self._order.request.margin))
        self._pace.route.budget_bytes = control.budget_bytes if control else None

    def _follow_budget(self) -> None:
        if control := self._summary.control:
            self._is_capping = True
            control.follow_budget()
            self._is_capping = False

    def _on_cuda(self, _: torch.nn.Module, device: int | torch.device | None = None) -> None:
        if not self._recorder.is_paused:
            self.on_device(torch.device("cuda" if device is None else device), False)

    def _on_fraction(self, fraction: float | None = None, *_: object) -> None:
        if not self._is_capping:
            self._own_fraction = fraction

    def _apply_fraction(self) -> None:
        """A limit that the program sets for itself is part of its budget, and does not replace the cap."""
        if (device := self._summary.device) and not self._is_capping:
            caller = replace(
                device.spec.caller, memory_fraction=self._own_fraction or self._order.caller.memory_fraction
            )
            device.spec = replace(device.spec, caller=caller)
            self._cap()

    def _beat(self, is_busy: bool) -> None:
        now = time.monotonic()
        if is_busy:
            self._pace.clock.pause()
        if (self._summary.device or is_busy) and (now > self._beaten[0] + _BEAT_SECONDS or is_busy != self._beaten[1]):
            self._beaten, control = (now, is_busy), self._summary.control
            host_cap = control.cap_bytes if control and self.on_cpu and self._order.learned.device else None
            if self._summary.device:
                self._mailbox.post("beat", (host_cap, is_busy, now))

    def _on_new_line(self, source: Source, line: int) -> None:
        if self._recorder.work and not self._recorder.is_paused and line in source.eventful_lines:
            self._pace.on_line(prose.place(source.file, line))
            self._summary.lines_by_place[prose.place(source.file, line)] = (source.file, line)

    def _on_turn(self) -> None:
        pace, order, clock = self._pace, self._order, self._pace.clock
        self._tracer.set_stage(pace.is_full)
        if order.may_extend and not clock.is_before(0.3):
            clock.limit = max(clock.limit, min(_MOST_SECONDS, _SHARE_OF_RUN * self._summary.real_seconds()))
        has_proved = self._recorder.work > 3 * MIN_STEPS and not any(
            loop.is_proving and loop.current and loop.current.is_open and not loop.inner for loop in pace.loops.values()
        )
        is_behind = not has_proved or any(mark.where for mark in pace.novelty.awaited.values())
        is_over = clock.left <= 0 and not (is_behind and clock.is_before(_OVERTIME))
        # A probe only measures, so where the scout found no end, it need not go beyond the scout's last mark.
        is_probe = not order.scouts and not order.request.validation
        has_seen_all = is_probe and not order.learned.reached_end and not pace.novelty.awaited and has_proved
        if (
            self._must_stop
            or is_over
            or (
                has_seen_all and (not self._recorder.trace or not self._recorder.is_opening) and not order.learned.piles
            )
        ):
            self.halt()

    def _has_waiting_branch(self) -> bool:
        tracer = self._tracer
        reach = Reach(tracer.sources.values(), tracer.lines(), self._recorder.model_lines)
        return reach.has_waiting_branch(tracer.lines(True, False))

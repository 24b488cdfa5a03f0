"""One size in, one record out."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from batchfit.core import interrupts
from batchfit.core.heap import HeapGrowth
from batchfit.core.recording import STEPS_THAT_PROVE_A_TREND
from batchfit.core.records import Outcome, Trial
from batchfit.core.requests import Failure, TrialReply, TrialRequest
from batchfit.core.settings import MIN_STEPS
from batchfit.data.profile import DataProfile
from batchfit.data.source import ShortBatchError
from batchfit.devices.base import Device
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.report import following, messages
from batchfit.report.findings import findings, growth_warning, lean_loop_findings, memory_taken
from batchfit.trial.control import Control
from batchfit.trial.failures import classify
from batchfit.trial.heap_watch import outgrown
from batchfit.trial.host_queues import HostQueues
from batchfit.trial.recorder import Recorder
from batchfit.trial.replaying import fragmented, judge, over_cap
from batchfit.trial.schedule import Schedule
from batchfit.trial.workload import Notes, TrialContext, Workload


@dataclass(frozen=True)
class TrialSetup:
    """What a process's trials share: a device at its baseline, and a way to get an untouched workload."""

    device: Device
    profile: DataProfile
    fresh_workload: Callable[[], contextlib.AbstractContextManager[Workload]]
    heartbeat: Callable[[int | None, bool], None] = lambda cap_bytes, is_busy: None
    world_size: int = 1
    any_rank: Callable[[bool], bool] = bool


class TrialExecution:
    def __init__(self, setup: TrialSetup, request: TrialRequest) -> None:
        self._setup, self._request, self._device, self._notes = setup, request, setup.device, Notes()
        self._control = control = Control(setup.device, request, setup.any_rank)
        self._recorder = Recorder(setup.device, lambda is_busy: setup.heartbeat(control.cap_bytes, is_busy))
        self._queues = HostQueues(request, setup.device.spec.kind == "cpu", setup.device.spec.sharers)
        self._schedule = Schedule(request, self._recorder, control, self._queues)
        self._ended_early = False
        self._available_size: int | None = None
        self._leaked_bytes, self._earlier_refusals = 0, setup.device.refusal_count()

    def run(self) -> TrialReply:
        request, recording, control, started = self._request, self._recorder.recording, self._control, time.monotonic()
        try:
            failure = self._run_workload()
        finally:
            unclean = self._clean_up()  # also after Ctrl-C
        self._queues.fill_together = self._notes.evaluates_mid_epoch
        if self._device.spec.kind == "cpu":
            recording.add_queues(self._queues.total().all_bytes, self._device.unused_bytes())
        is_clean = not unclean and not self._leaked_bytes
        clean_up_error = unclean.message if failure and unclean and not failure.ruins_process else ""
        failure, forecast = failure or unclean or self._rejection(), None
        if not failure:
            with interrupts.allowed():
                failure, forecast = self._replay()
        trial = Trial(
            batch_size=request.size,
            outcome=failure.outcome if failure else Outcome.FIT,
            steps=len(recording.steps),
            peak_bytes=recording.peak_bytes,
            baseline_restored=is_clean,
            pid=os.getpid(),
            seconds=time.monotonic() - started,
            validation=request.validation,
            accumulation_steps=request.accumulation_steps,
            samples=recording.samples,
            budget_bytes=control.budget_bytes,
            cap_bytes=control.cap_bytes,
            extra_context_bytes=self._device.extra_context_bytes,
            leaked_bytes=self._leaked_bytes,
            phase_bytes=recording.phase_bytes,
            rank_peak_bytes=(recording.peak_bytes,),
            ambiguous=bool(failure and failure.ambiguous),
            available_size=self._available_size,
            forecast_size=forecast,
            message=failure.message if failure else "",
            seconds_per_sample=recording.seconds_per_sample(),
        )
        return TrialReply(
            trial,
            failure if self._available_size is None else None,
            recording.memory,
            tuple(dict.fromkeys(self._notes.assumptions)),
            self._warnings() if request.validation and not failure else (),
            memory_taken(self._device.spec.name, *self._device.taken_bytes()),
            clean_up_error,
            recording.has_batch_norm,
            recording.needs_two_samples,
            meetings=recording.meetings,
            reusable=is_clean and not (failure and failure.ruins_process) and self._device.is_reusable(),
            change=self._change(),
            growth_warning=growth_warning(recording, control.budget_bytes),
            host_size_limit=self._queues.size_limit(),
            kept_output_bytes=self._notes.kept_output_bytes,
            others_bytes=self._device.taken_bytes()[1],
            heap_growth=self._heap_growth,
        )

    def _run_workload(self) -> Failure | None:
        setup, request, device = self._setup, self._request, self._device
        context = TrialContext(
            request, device.torch_device, setup.world_size, setup.profile, self._schedule, self._notes
        )
        try:
            if request.validation or request.forecast_up_to:
                self._recorder.start_trace()
            with self._watching(), self._control.in_force(), setup.fresh_workload() as workload:
                try:
                    setup.heartbeat(self._control.cap_bytes, request.is_timing)  # a timing sends no more
                    self._schedule.counts.include(*workload.user_code())
                    with interrupts.allowed():
                        workload.run(context)
                    self._schedule.end_step()
                    device.finish_step()
                finally:
                    self._lift_cap()
                    self._schedule.close()
        except ShortBatchError as short:
            self._available_size = short.available
            return Failure(Outcome.ERROR, str(short))
        except (Exception, SystemExit) as error:
            self._lift_cap()
            failure = classify(error, on_cpu=device.spec.kind == "cpu")
            real_steps = self._notes.real_steps
            # Code that counts the real run's steps, as a table of learning rates does, may refuse one more.
            self._ended_early = bool(failure.is_fatal and real_steps and self._schedule.steps_served > real_steps)
            return None if self._ended_early else replace(failure, remedy=failure.remedy or self._notes.remedy)
        return None

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return self._recorder.watching()

    def _lift_cap(self) -> None:
        """Restoring the workload, and describing an error, need memory too."""
        with contextlib.suppress(RuntimeError):  # a ruined context refuses, and ``_clean_up`` reports it
            self._control.follow_budget()
            self._device.cap(None)

    def _clean_up(self) -> Failure | None:
        try:
            self._device.cap(None)
            self._recorder.finish()
            self._recorder.stop_trace()
            if self._recorder.compilations:
                torch.compiler.reset()  # so that many sizes never add up to the recompile limit
            self._device.release()
            self._leaked_bytes = self._device.leaked_bytes()
        except Exception as error:
            failure = classify(error, on_cpu=self._device.spec.kind == "cpu")
            return replace(failure, message=messages.IN_CLEAN_UP.format(message=failure.message), ruins_process=True)
        return None

    def _rejection(self) -> Failure | None:
        """Why a trial that raised nothing is still no fit."""
        recording = self._recorder.recording
        if len(recording.steps) < MIN_STEPS and not self._ended_early:
            return Failure(Outcome.ERROR, messages.TOO_FEW_STEPS.format(steps=len(recording.steps), least=MIN_STEPS))
        if self._schedule.trains and not recording.backward_passes:
            return Failure(Outcome.ERROR, messages.NO_BACKWARD)
        retries_constantly = recording.retrying_steps() >= STEPS_THAT_PROVE_A_TREND
        if retries_constantly and self._request.validation and not self._recorder.events:  # else replays judge that
            return fragmented(messages.CONSTANT_RETRIES)
        return (
            over_cap(self._recorder, self._recorder.events, self._control, self._device)
            or outgrown(self._heap_growth, self._request, recording.peak_bytes, self._control.budget_bytes)
            or self._queues.failure()
        )

    def _shapes(self) -> tuple[BatchShapes, BatchShapes]:
        """Of training, and of evaluation."""
        return self._notes.shapes or (self._setup.profile.training, self._setup.profile.evaluation)

    @cached_property
    def _heap_growth(self) -> HeapGrowth | None:
        """Once the workload has run."""
        return self._recorder.heap.growth(self._request, self._setup.profile.facts, self._shapes()[0])

    def _change(self) -> str:
        signs = {
            following.ENDS_EARLY: self._ended_early,
            following.GROWS: self._recorder.recording.growth_bytes(),
            following.KEEPS_COUNT: self._schedule.counts.keep_changing(),
        }
        return next((reason for reason, is_seen in signs.items() if is_seen), "")

    def _replay(self) -> tuple[Failure | None, int | None]:
        """A failure that only a longer run would meet, and the size that the replays expect to pass validation."""
        self._setup.heartbeat(self._control.cap_bytes, True)
        judgement = judge(self._recorder, self._control, self._device, self._request, self._shapes())
        self._notes.warnings += filter(None, [judgement.warning])
        return judgement.failure, judgement.forecast

    def _warnings(self) -> tuple[str, ...]:
        notes, recording, budget = self._notes, self._recorder.recording, self._control.budget_bytes
        found = [*notes.warnings, *[messages.PARTIAL_BATCH_SCAN] * self._schedule.scan_was_partial]
        if reason := self._recorder.not_traced:
            found.append(messages.NOT_REPLAYED.format(reason=reason))
        found += [messages.SLOWER_PLAN] * (self._device.refusal_count() > self._earlier_refusals)
        found += findings(recording, budget, self._device.spec.name)
        found += self._recorder.heap.warnings(self._heap_growth, budget)
        if notes.lean_loop and budget and recording.phase_bytes:
            found += lean_loop_findings(recording, budget, self._request.accumulation_steps > 1, notes.inferred_step)
        return tuple(found)

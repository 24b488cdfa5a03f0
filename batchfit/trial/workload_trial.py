"""A trial of a workload, on the batches of a schedule."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from batchfit._compat import dynamo
from batchfit.core import interrupts
from batchfit.core.records import Outcome
from batchfit.core.requests import Beat, Failure, TrialReply, TrialRequest
from batchfit.core.settings import MIN_STEPS
from batchfit.data.profile import DataProfile
from batchfit.data.source import ShortBatchError
from batchfit.devices.base import Device
from batchfit.recording import trends
from batchfit.recording.recording import Notes, Recording
from batchfit.trial.no_skipping import endless_schedules
from batchfit.trial.run import TrialRun
from batchfit.trial.schedule import Schedule
from batchfit.trial.workload import TrialContext, Workload


@dataclass(frozen=True)
class TrialSetup:
    """What a process's trials share: a device at its baseline, and a way to get an untouched workload."""

    device: Device
    profile: DataProfile
    fresh_workload: Callable[[], contextlib.AbstractContextManager[Workload]]
    heartbeat: Callable[[Beat], None] = lambda beat: None
    world_size: int = 1
    any_rank: Callable[[bool], bool] = bool


def run_trial(setup: TrialSetup, request: TrialRequest) -> TrialReply:
    return _WorkloadTrial(setup, request).run()


class _WorkloadTrial:
    """Its process goes on to other trials, so it also frees the memory, and checks that against the baseline."""

    def __init__(self, setup: TrialSetup, request: TrialRequest) -> None:
        profile = setup.profile
        notes = Notes(facts=profile.facts, shapes=(profile.training, profile.evaluation))
        self._setup = setup
        self._recording = Recording(request, notes=notes)
        self._trial = TrialRun(self._recording, setup.heartbeat, setup.any_rank)
        self._schedule = Schedule(self._trial)
        self._ended_early = False
        self._available_size: int | None = None
        self._leaked_bytes = 0

    def run(self) -> TrialReply:
        try:
            failure = self._run_workload()
        finally:
            unclean = self._trial.stop(self._free_memory)  # also after Ctrl-C
        clean_up_error = unclean.message if failure and unclean and not failure.ruins_process else ""
        reply = self._trial.reply(failure or unclean or self._too_little_work())
        is_clean = not unclean and not self._leaked_bytes
        is_ruined = reply.failure and reply.failure.ruins_process
        trial = replace(
            reply.trial,
            baseline_restored=is_clean,
            leaked_bytes=self._leaked_bytes,
            available_size=self._available_size,
        )
        return replace(
            reply,
            trial=trial,
            failure=reply.failure if self._available_size is None else None,
            clean_up_error=clean_up_error,
            reusable=is_clean and not is_ruined and self._setup.device.is_reusable(),
            change=self._sign_of_change(),
        )

    def _run_workload(self) -> Failure | None:
        setup = self._setup
        notes = self._recording.notes
        try:
            control = self._trial.attach(setup.device)
            with self._trial.watching(), dynamo.failing_at_recompile_limit(), torch.enable_grad(), endless_schedules():
                control.read_budget()
                cap = self._recording.device.cap_bytes
                if cap is not None and (setup.device.baseline_bytes or 0) > cap:
                    # Under a limit that is already passed, even the interpreter cannot be relied on.
                    raise torch.OutOfMemoryError("The process is over the limit before it has built the model.")
                control.cap()
                with setup.fresh_workload() as workload:
                    self._serve(workload)
        except ShortBatchError as short:
            self._available_size = short.available
            return Failure(Outcome.ERROR, str(short))
        except (Exception, SystemExit) as error:
            failure = self._trial.classify(error)
            # Code that counts the real run's steps, as a table of learning rates does, may refuse one more.
            if failure.is_fatal and notes.real_steps and self._schedule.steps_served > notes.real_steps:
                self._ended_early = True
                return None
            return replace(failure, remedy=failure.remedy or notes.remedy)
        return None

    def _serve(self, workload: Workload) -> None:
        setup = self._setup
        recording = self._recording
        schedule = self._schedule
        device = setup.device
        context = TrialContext(
            recording.request, device.torch_device, setup.world_size, setup.profile, schedule, recording.notes
        )
        try:
            self._trial.beat()
            schedule.signs.include(*workload.user_code())
            with interrupts.allowed():
                workload.run(context)
            schedule.end_step()
            device.finish_step()
        finally:
            self._trial.lift_cap()
            schedule.close()

    def _free_memory(self) -> None:
        if self._recording.compilations:
            torch.compiler.reset()  # so that many sizes never add up to the recompile limit
        self._setup.device.release()
        self._leaked_bytes = self._setup.device.leaked_bytes()

    def _too_little_work(self) -> Failure | None:
        recording = self._recording
        if recording.request.is_timing:
            return None
        if len(recording.steps) < MIN_STEPS and not self._ended_early:
            message = f"The loop ended after {len(recording.steps)} of {MIN_STEPS} steps, so nothing is proved."
            return Failure(Outcome.ERROR, message)
        if self._schedule.trains and not recording.backward_passes:
            return Failure(Outcome.ERROR, "No step ran a backward pass: training_step returned no loss.")
        return None

    def _sign_of_change(self) -> str:
        if self._ended_early:
            return "it has fewer steps than a trial takes"
        if trends.growth_bytes(self._recording):
            return "memory grows from step to step"
        return self._schedule.signs.reason

"""One size in, one record out."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from batchfit.devices.base import Device
from batchfit.failures import Failure, classify
from batchfit.findings import findings
from batchfit.isolation.compiled import watching_compilation
from batchfit.job import Job, Report
from batchfit.meter import Meter
from batchfit.records import MemoryUse, Outcome, Trial
from batchfit.replay.recording import Recording
from batchfit.replay.rehearsal import CONSTANT_RETRIES, FRAGMENTS, Rehearsal
from batchfit.replay.thinning import thinned
from batchfit.settings import MIN_STEPS
from batchfit.units import format_bytes
from batchfit.workloads.base import Survey, Workload
from batchfit.workloads.feed import ShortBatchError

# A validation that reserved this share of its cap leaves too little to gain from a forecast.
_FULL_SHARE = 0.95
_NOT_REPLAYED = (
    "The validation's allocations could not be replayed, so fragmentation in a longer run was not checked. "
    "If the shapes of your batches vary, raise margin."
)


@dataclass
class Bench:
    """Where trials run: a device at its baseline, and a way to get an untouched workload."""

    device: Device
    survey: Survey
    borrow_workload: Callable[[], contextlib.AbstractContextManager[Workload]]
    heartbeat: Callable[[Meter, bool], None] = lambda meter, compiling: None
    world_size: int = 1
    any_rank: Callable[[bool], bool] = bool

    def run_trial(self, job: Job) -> Report:
        device, started = self.device, time.monotonic()
        meter: Meter = Meter(device, job, lambda: self.heartbeat(meter, False), self.world_size, self.any_rank)
        memory, leaked, forecast, is_clean = MemoryUse(), 0, None, False
        try:
            failure, available_size = self._execute(meter)
        finally:
            # Also after Ctrl-C, when the hooks may be on the caller's own model. A ruined context refuses all this.
            with contextlib.suppress(RuntimeError):
                memory = meter.finish()
                device.stop_recording()
                device.release()
                leaked = device.leaked_bytes()
                is_clean = not leaked
        failure = failure or _rejection(meter)
        if not failure and is_clean:
            failure, forecast = self._rehearse(meter)

        trial = Trial(
            batch_size=job.size,
            outcome=failure.outcome if failure else Outcome.FIT,
            steps=len(meter.steps),
            peak_bytes=meter.peak_bytes,
            baseline_restored=is_clean,
            pid=os.getpid(),
            seconds=time.monotonic() - started,
            validation=job.validation,
            accumulation_steps=job.accumulation_steps,
            samples=meter.samples,
            budget_bytes=meter.budget_bytes,
            cap_bytes=meter.cap_bytes,
            extra_context_bytes=device.extra_context_bytes,
            leaked_bytes=leaked,
            phase_bytes=meter.phase_bytes,
            rank_peak_bytes=(meter.peak_bytes,),
            ambiguous=bool(failure and failure.ambiguous),
            available_size=available_size,
            forecast_size=forecast,
            message=failure.message if failure else "",
        )
        return Report(
            trial,
            failure if available_size is None else None,
            memory,
            tuple(meter.assumptions),
            (*meter.warnings, *(findings(meter, memory) if job.validation and not failure else ())),
            device.taken_note(),
            meter.has_batch_norm,
            meter.needs_two_samples,
            reusable=is_clean and not (failure and failure.ruins_process) and device.is_reusable(),
        )

    def _rehearse(self, meter: Meter) -> tuple[Failure | None, int | None]:
        """A failure that only a longer run would meet, and the size that the replays expect to pass validation."""
        job, cap, budget = meter.job, meter.cap_bytes, meter.budget_bytes
        if not (self.device.has_replays and cap and budget and meter.peak_bytes) or meter.growth_bytes():
            return None, None
        self.heartbeat(meter, True)
        events = meter.events or []
        recording = Recording(*thinned(events, meter.step_starts), job.size, self.device.extra_context_bytes)
        # More room can end a run too: the cap makes the allocator flush its cache before anything pins it.
        fits_budget = self.device.replay(events, budget)
        # A replay that cannot even repeat the trial, as with CUDA graphs' private pools, proves nothing.
        if not recording.is_whole() or not (fits_budget or self.device.replay(events, cap)):
            if job.validation and meter.peak_bytes > budget / 2:
                meter.warn(_NOT_REPLAYED)
            return None, None
        rehearsal = Rehearsal(recording, self.device, self.survey.training, self.survey.validation, cap, budget)
        if job.validation and (message := rehearsal.objection(job.size) if fits_budget else FRAGMENTS):
            return _fragmented(message), rehearsal.forecast(job.size - 1)
        if job.validation and meter.peak_bytes > _FULL_SHARE * cap:
            return None, job.size
        return None, rehearsal.forecast(job.forecast_up_to) if job.forecast_up_to else None

    def _execute(self, meter: Meter) -> tuple[Failure | None, int | None]:
        def on_compile() -> None:
            meter.compilations += 1
            self.heartbeat(meter, True)

        device = self.device
        try:
            device.take_peak()
            if meter.job.validation or meter.job.forecast_up_to:
                device.start_recording()
            meter.apply_cap()
            self.heartbeat(meter, False)
            with watching_compilation(on_compile), torch.enable_grad(), self.borrow_workload() as workload:
                try:
                    workload.run(meter.job, self.survey, meter)
                    device.finish_step()
                finally:
                    # Cleaning up, and describing an error, need memory too.
                    with contextlib.suppress(RuntimeError):
                        device.cap(None)
        except ShortBatchError as short:
            return Failure(Outcome.ERROR, str(short)), short.available
        except (Exception, SystemExit) as error:
            with contextlib.suppress(RuntimeError):
                device.cap(None)
            failure = classify(error, on_cpu=device.spec.kind == "cpu")
            return replace(failure, remedy=failure.remedy or meter.advice), None
        return None, None


def _fragmented(message: str) -> Failure:
    remedy = f"{message} Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad to fewer shapes."
    return Failure(Outcome.OUT_OF_MEMORY, message, remedy=remedy)


def _rejection(meter: Meter) -> Failure | None:
    """Why a trial that raised nothing is still no fit."""
    if len(meter.steps) < MIN_STEPS:
        return Failure(
            Outcome.ERROR, f"The loop ended after {len(meter.steps)} of {MIN_STEPS} steps, so nothing is proved."
        )
    if meter.job.validation and not meter.events and meter.retries_constantly():
        return _fragmented(CONSTANT_RETRIES)
    if meter.peak_bytes and meter.cap_bytes and meter.peak_bytes > meter.cap_bytes:
        return Failure(
            Outcome.OUT_OF_MEMORY,
            f"The peak of {format_bytes(meter.peak_bytes)} is over the limit of {format_bytes(meter.cap_bytes)}.",
        )
    return None

"""Run trials in worker processes, one for each rank."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from batchfit.devices import BACKENDS
from batchfit.devices.base import DeviceSpec
from batchfit.errors import CannotSendError
from batchfit.failures import Failure
from batchfit.isolation import torch_state
from batchfit.isolation.merge import merge_facts, merge_reports, root_cause
from batchfit.isolation.parcel import Parcel
from batchfit.isolation.parking import parked, training_tensors
from batchfit.isolation.peers import Peers
from batchfit.isolation.process import Process
from batchfit.isolation.ranks import Seat
from batchfit.isolation.watch import Patience, Wait, wait_for
from batchfit.isolation.worker import Open, Preload
from batchfit.job import DataFacts, Job, Report
from batchfit.records import Trial
from batchfit.report.errors import error_for
from batchfit.settings import Settings
from batchfit.workloads.base import Survey, Workload

_MOST_CPU_RANKS = 8


class WorkerRunner:
    isolated = True

    def __init__(
        self, workload: Workload, settings: Settings, device_name: str, exits: contextlib.ExitStack, peers: Peers | None
    ) -> None:
        self.device_name, self._settings, self._peers = device_name, settings, peers
        self.warnings: list[str] = []
        names = [device_name] if peers else self._local_devices()
        self._patience = Patience(settings.timeout)
        self._active: list[Process] = []
        self._spare: list[Process] = []
        self._is_fresh = True
        self._generation = self._validations = 0
        self._surveys: list[Survey | None] = [None] * len(names)

        self._parcel = Parcel()
        exits.callback(self._parcel.close)
        # Workers must be gone before the caller's tensors return to the device.
        parking = exits.enter_context(contextlib.ExitStack())
        exits.callback(self._close)
        self._preload: Preload | None = None
        self._start_spares()  # they import while the parcel is packed
        self._preload = Preload(self._parcel.pack(workload, vars(workload)), torch_state.capture())
        for process in self._spare:
            process.send(self._preload)
        if DeviceSpec(device_name).kind != "cpu":
            parking.enter_context(parked([*self._parcel.device_tensors, *training_tensors(workload.owned())]))
        self._parcel.device_tensors.clear()
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", peers.size)) if peers else len(names)
        backend = BACKENDS[DeviceSpec(device_name).kind]
        self._specs = [DeviceSpec(name, settings.memory_limit, backend.caller_view(name), sharers) for name in names]
        self._meeting_point = peers.meeting_point() if peers else None

    def survey(self) -> DataFacts:
        if failure := self._open():
            raise error_for(failure, [])
        return merge_facts(self._from_all_ranks([survey.facts for survey in self._surveys if survey]))

    def run(self, job: Job) -> Report:
        if job.validation and not self._is_fresh:
            self._retire()
        if not self._active and (failure := self._open()):
            raise error_for(failure, [])
        # Most searches end at their first validation, so only a second one is a reason to expect a third.
        if not job.validation or self._validations:
            self._start_spares()
        self._validations += job.validation
        self._is_fresh = False

        started = time.monotonic()
        for process in self._active:
            process.send(job)
        waits = wait_for(self._active, self._patience, job.size, self._on_cpu, self._peers)
        report = merge_reports(self._from_all_ranks([_report(wait, job, time.monotonic() - started) for wait in waits]))
        if report.trial.fits:
            self._patience.learn(job.size, max(wait.longest_silence for wait in waits))
        if not report.reusable:
            self._retire()
        return report

    @property
    def _on_cpu(self) -> bool:
        return self.device_name == "cpu"

    def _local_devices(self) -> list[str]:
        wanted, kind = self._settings.world_size, DeviceSpec(self.device_name).kind
        if wanted == 1:
            return [self.device_name]
        count = min(wanted, _MOST_CPU_RANKS if kind == "cpu" else BACKENDS[kind].count())
        if count < wanted:
            self.warnings.append(
                f"Trials ran on {count} of world_size={wanted} ranks, as this machine has room for no more. "
                "DDP needs the same memory on any number of ranks; a sharded model needs less on more."
            )
        return [f"{kind}:{index}" if kind in ("cuda", "xpu") else kind for index in range(count)]

    def _start_spares(self) -> None:
        while len(self._spare) < len(self._surveys):
            self._spare.append(Process("batchfit.isolation.worker:serve", [self._parcel.handle]))
            if self._preload:
                self._spare[-1].send(self._preload)

    def _open(self) -> Failure | None:
        self._start_spares()
        self._active, self._spare, self._is_fresh = self._spare, [], True
        self._generation += 1
        for index, process in enumerate(self._active):
            process.send(Open(self._specs[index], self._settings, self._seat(index), self._surveys[index]))
        extra = 4 * self._settings.scan_seconds
        waits = wait_for(self._active, self._patience, None, self._on_cpu, self._peers, extra)
        answers = self._from_all_ranks([(wait.kind, None if wait.kind == "done" else wait.answer) for wait in waits])
        if unreadable := next((answer for kind, answer in answers if kind == "unreadable"), None):
            raise CannotSendError(f"A worker process could not rebuild the workload ({unreadable}).")
        if failure := root_cause([answer for _, answer in answers]):
            return failure
        for index, wait in enumerate(waits):
            survey, warnings = wait.answer
            self._surveys[index] = self._surveys[index] or survey
            self.warnings += warnings
        return None

    def _seat(self, index: int) -> Seat | None:
        if self._peers and self._meeting_point:
            return Seat(self._peers.rank, self._peers.size, self._meeting_point, self._generation, self._peers.backend)
        if self._settings.world_size == 1:
            return None
        return Seat(index, len(self._active), os.path.join(self._active[0].scratch, "group"), self._generation)

    def _from_all_ranks(self, local: list[Any]) -> list[Any]:
        return [entry for entries in self._peers.gather(local) for entry in entries] if self._peers else local

    def _retire(self) -> None:
        while self._active:
            self._active[-1].close()
            self._active.pop()

    def _close(self) -> None:
        self._active, self._spare = self._active + self._spare, []
        self._retire()


def _report(wait: Wait, job: Job, seconds: float) -> Report:
    if isinstance(wait.answer, Report):
        return wait.answer
    failure: Failure = wait.answer
    # The process is gone, and its memory with it.
    trial = Trial(
        job.size,
        failure.outcome,
        pid=wait.process.pid,
        seconds=seconds,
        validation=job.validation,
        accumulation_steps=job.accumulation_steps,
        cap_bytes=wait.cap_bytes,
        ambiguous=failure.ambiguous,
        message=failure.message,
    )
    return Report(trial, failure, reusable=False)

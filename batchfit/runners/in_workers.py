"""Run trials in worker processes, one for each rank."""

import contextlib
import os
import socket
import time
from typing import TypeVar

import torch

from batchfit.core import interrupts
from batchfit.core.errors import CannotSendError
from batchfit.core.requests import DataFacts, Failure, SetupError, TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.data.profile import DataProfile
from batchfit.devices import BACKENDS
from batchfit.devices.base import DeviceSpec
from batchfit.protection.spec import GuardSpec
from batchfit.report import messages
from batchfit.runners import worker
from batchfit.runners.launched_ranks import LaunchedRanks
from batchfit.runners.merge import merge_facts, merge_replies, root_cause
from batchfit.runners.offload import offloaded, training_tensors
from batchfit.runners.pickling.workload_file import WorkloadFile
from batchfit.runners.process.parent import Process
from batchfit.runners.process.template import shared_template
from batchfit.runners.protecting import Protector
from batchfit.runners.sent_workload import SentWorkload
from batchfit.runners.table_template import with_table
from batchfit.runners.torch_settings import TorchSettings
from batchfit.runners.watch import PendingReply, Timeouts, reply_of, wait_for
from batchfit.runners.worker_group import GroupMember
from batchfit.trial.workload import Workload

Value = TypeVar("Value")
_MOST_CPU_RANKS = 8


class WorkerRunner:
    isolated = True

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        device_name: str,
        exits: contextlib.ExitStack,
        ranks: LaunchedRanks | None,
    ) -> None:
        self.device_name, self._settings, self._ranks = device_name, settings, ranks
        self.warnings: list[str] = []
        names = [device_name] if ranks else self._local_devices()
        self._timeouts = Timeouts(settings.timeout)
        self._workers: list[Process] = []
        self._protector = Protector(settings.allow_writes)
        self._is_fresh, self._generation = True, 0
        self._profiles: list[DataProfile | None] = [None] * len(names)

        # The model returns to the device only after the workers have left it.
        offloading = exits.enter_context(contextlib.ExitStack())
        # It imports while the workload is written.
        template = exits.enter_context(shared_template(real_speed=self._on_cpu and settings.objective == "throughput"))
        self._file = exits.enter_context(contextlib.closing(WorkloadFile()))
        with interrupts.allowed():
            self._layout = self._file.write(workload, vars(workload))
        self._table = exits.enter_context(contextlib.ExitStack())
        self._template = self._table.enter_context(with_table(template, self._file.handle, self._layout))
        exits.callback(self._end_workers)
        self._torch_settings = TorchSettings.capture()
        self.warnings += self._torch_settings.warnings
        if not self._on_cpu:
            offloading.enter_context(offloaded([*self._file.device_tensors, *training_tensors(workload.owned())]))
        self._file.device_tensors.clear()
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) if ranks else len(names)
        backend = BACKENDS[DeviceSpec(device_name).kind]
        lacks_ranks = not ranks and len(names) < settings.world_size
        self._specs = [
            DeviceSpec(name, settings.limit_bytes, backend.caller_view(name), sharers, lacks_ranks) for name in names
        ]
        self._meeting_point = ranks.meeting_point() if ranks else None

    def profile(self) -> DataFacts:
        self._start_workers()
        return merge_facts(self._from_all_ranks([profile.facts for profile in self._profiles if profile]))

    def run(self, request: TrialRequest) -> TrialReply:
        if (request.validation or request.is_timing) and not self._is_fresh:
            self._end_workers()
        if not self._workers:
            self._start_workers()
        was_fresh, self._is_fresh, started = self._is_fresh, False, time.monotonic()
        for process in self._workers:
            process.send(request)
        pending = wait_for(self._workers, self._timeouts, request.size, self._on_cpu, self._ranks)
        seconds = time.monotonic() - started
        local = [
            self._protector.reviewed(reply_of(one, request, seconds), one.process.output_tail()) for one in pending
        ]
        reply = merge_replies(self._from_all_ranks(local))
        if reply.trial.fits and not request.is_timing:
            self._timeouts.learn(request.size, max(one.longest_silence for one in pending))
        is_doubtful = self._protector.try_other_level(reply.failure) or (
            reply.may_have_tripped_over_writes and not was_fresh
        )
        if is_doubtful or not reply.reusable:
            self._end_workers()
        return self.run(request) if is_doubtful else reply

    def hand_over(self) -> SentWorkload:
        """Ends the workers, so that another process has the device to itself."""
        self._end_workers()
        self._table.close()
        (spec,) = self._specs
        return SentWorkload(self._file.handle, self._layout, self._torch_settings, spec.name, spec.caller)

    @property
    def _on_cpu(self) -> bool:
        return self.device_name == "cpu"

    def _local_devices(self) -> list[str]:
        wanted, kind = self._settings.world_size, DeviceSpec(self.device_name).kind
        if wanted == 1:
            return [self.device_name]
        present = _MOST_CPU_RANKS if kind == "cpu" else BACKENDS[kind].count()
        count, is_numbered = min(wanted, present), kind in ("cuda", "xpu")
        if count < wanted:
            warning = messages.FEWER_RANKS.format(count=count, wanted=wanted)
            self.warnings.append(warning + messages.COMMUNICATOR_ALLOWANCE * is_numbered)
        if not is_numbered:
            return [kind] * count
        first = min(torch.device(self.device_name).index, present - count)  # from the named one on, if there are enough
        return [f"{kind}:{index}" for index in range(first, first + count)]

    def _start_workers(self) -> None:
        self._is_fresh, self._generation = True, self._generation + 1
        has_to_profile, guard, began_at = self._profiles[0] is None, self._open_shared_scratch(), time.time()
        for spec, profile in zip(self._specs, self._profiles, strict=True):
            entry, modules = f"{worker.__name__}:serve", self._layout.module_files
            self._workers.append(process := Process(entry, [self._file.handle], self._template, modules, guard=guard))
            member = self._member(len(self._workers) - 1, guard.folder)
            seed = hash((torch.initial_seed(), self._generation, len(self._workers))) % 2**63
            process.send(worker.Open(self._layout, self._torch_settings, spec, self._settings, member, seed, profile))
        replies = wait_for(
            self._workers, self._timeouts, None, self._on_cpu, self._ranks, 4 * self._settings.scan_seconds
        )
        answers = self._from_all_ranks(list(map(self._trouble_in_opening, replies)))
        if unreadable := next((answer for answer in answers if isinstance(answer, str)), None):
            raise CannotSendError(f"A worker process could not rebuild the workload ({unreadable}).")
        if failure := root_cause([answer for answer in answers if not isinstance(answer, str)]):
            self._end_workers()
            if not self._protector.try_other_level(failure):
                raise SetupError(failure)
            return self._start_workers()
        for index, pending in enumerate(replies):
            profile, warnings = pending.answer
            self._profiles[index] = self._profiles[index] or profile
            self.warnings += warnings
        self.warnings += self._protector.slow_cache_warnings(time.time() - began_at, time.time())
        if has_to_profile and any(self._from_all_ranks([self._protector.view().hides_files()])):
            self._end_workers()  # reading the data removed files, which the first trial would miss

    def _trouble_in_opening(self, pending: PendingReply) -> Failure | str | None:
        """Text says why the workload could not be read."""
        if pending.kind == "failed":
            return self._protector.explained(pending.answer, pending.process.output_tail())
        return pending.answer if pending.kind == "unreadable" else None

    def _open_shared_scratch(self) -> GuardSpec:
        """The ranks on one machine read each other's writes."""
        host = socket.gethostname()
        specs = self._from_all_ranks([(host, self._protector.open())])
        first = next(spec for name, spec in specs if name == host)
        self._protector.share(first)
        return first

    def _member(self, index: int, scratch: str) -> GroupMember | None:
        if self._ranks and self._meeting_point:
            return GroupMember(
                self._ranks.rank, self._ranks.size, self._meeting_point, self._generation, self._ranks.backend
            )
        if self._settings.world_size == 1:
            return None
        return GroupMember(index, len(self._specs), os.path.join(scratch, "group"), self._generation)

    def _from_all_ranks(self, local: list[Value]) -> list[Value]:
        return [entry for entries in self._ranks.gather(local) for entry in entries] if self._ranks else local

    def _end_workers(self) -> None:
        while self._workers:
            self._workers[-1].close()
            self._workers.pop()
        self._protector.close()

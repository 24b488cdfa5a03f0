"""Run traced trials in a worker, since tracing changes PyTorch for its whole process."""

import contextlib
import time

import torch

from batchfit.core import interrupts
from batchfit.core.errors import CannotSendError
from batchfit.core.requests import DataFacts, SetupError, TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.data.profile import DataProfile
from batchfit.estimates import worker
from batchfit.estimates.bounding import TracedReply
from batchfit.estimates.gpus import Gpu
from batchfit.report import messages
from batchfit.runners.pickling.workload_file import WorkloadFile
from batchfit.runners.process.parent import Process
from batchfit.runners.process.template import shared_template
from batchfit.runners.protecting import Protector
from batchfit.runners.torch_settings import TorchSettings
from batchfit.runners.watch import Timeouts, reply_of, wait_for
from batchfit.trial.workload import Workload


class TracingRunner:
    """One worker stands for every rank. It serves validations too, as each trial starts from an empty allocator."""

    isolated = True

    def __init__(
        self, workload: Workload, settings: Settings, gpu: Gpu, sharding: str | None, exits: contextlib.ExitStack
    ) -> None:
        self.device_name, self._settings, self._gpu, self._sharding = gpu.name, settings, gpu, sharding
        self._timeouts = Timeouts(settings.timeout)
        self._protector = Protector(settings.allow_writes)
        self.operators_in_batch = 1
        self._worker: Process | None = None
        self._profile: DataProfile | None = None
        self._template = exits.enter_context(shared_template())
        self._file = exits.enter_context(contextlib.closing(WorkloadFile()))
        exits.callback(self._end_worker)
        try:
            with interrupts.allowed():
                self._layout = self._file.write(workload, vars(workload))
        except CannotSendError as error:
            raise CannotSendError(f"{error} {messages.MAKE_SENDABLE}") from None
        self._torch_settings = TorchSettings.capture(stands_in=False)
        self.warnings = list(self._torch_settings.warnings)

    def profile(self) -> DataFacts:
        self._start_worker()
        assert self._profile is not None
        return self._profile.facts

    def run(self, request: TrialRequest) -> TrialReply:
        was_fresh, started = self._worker is None, time.monotonic()
        process = self._worker or self._start_worker()
        process.send(request)
        (pending,) = wait_for([process], self._timeouts, request.size, False, None)
        reply = self._protector.reviewed(reply_of(pending, request, time.monotonic() - started), process.output_tail())
        if isinstance(reply, TracedReply) and reply.trial.fits:
            self.operators_in_batch = 1 + reply.operator_count // (reply.trial.steps * request.accumulation_steps)
        is_doubtful = self._protector.try_other_level(reply.failure) or (
            reply.may_have_tripped_over_writes and not was_fresh
        )
        if is_doubtful or not reply.reusable:
            self._end_worker()
        return self.run(request) if is_doubtful else reply

    def _start_worker(self) -> Process:
        settings, modules = self._settings, [worker.__name__, *self._layout.module_files]
        guard, began_at = self._protector.open(), time.time()
        process = Process(f"{worker.__name__}:serve", [self._file.handle], self._template, modules, guard=guard)
        self._worker, seed = process, torch.initial_seed() % 2**63
        process.send(
            worker.Open(self._layout, self._torch_settings, self._gpu, self._sharding, settings, seed, self._profile)
        )
        (pending,) = wait_for([process], self._timeouts, None, False, None, 4 * settings.scan_seconds)
        if pending.kind != "done":
            failure = self._protector.explained(pending.answer, process.output_tail())
            if not self._protector.try_other_level(failure):
                raise SetupError(failure)
        else:
            self.warnings += self._protector.slow_cache_warnings(time.time() - began_at, time.time())
            has_profiled, self._profile = self._profile is None, pending.answer
            # If reading the data has removed files, the first trial would miss them.
            if not (has_profiled and self._protector.view().hides_files()):
                return process
        self._end_worker()
        return self._start_worker()

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        self._protector.close()

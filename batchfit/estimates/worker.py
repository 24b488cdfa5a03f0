"""What an estimate's worker process does: become the traced GPU, then run trials on it."""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from batchfit._compat.collectives import join_absent_ranks
from batchfit.core.requests import TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.data.one_shot import left_whole
from batchfit.data.profile import DataProfile
from batchfit.estimates.bounding import Bounding
from batchfit.estimates.device import TracedDevice
from batchfit.estimates.gpus import Gpu
from batchfit.estimates.tracing.posing import pose_as_cuda
from batchfit.estimates.tracing.tracer import Tracer
from batchfit.estimates.workload import TracedWorkload
from batchfit.runners.pickling.workload_file import FileLayout, WorkloadReader
from batchfit.runners.process.child import ParentConnection
from batchfit.runners.torch_settings import TorchSettings
from batchfit.runners.worker_start import import_callers_modules
from batchfit.trial.execute import TrialExecution, TrialSetup
from batchfit.trial.failures import classify
from batchfit.trial.workload import Workload


@dataclass(frozen=True)
class Open:
    layout: FileLayout
    torch_settings: TorchSettings
    gpu: Gpu
    sharding: str | None
    settings: Settings
    seed: int
    profile: DataProfile | None  # None asks this worker to make it


def serve(parent: ParentConnection) -> None:
    opening: Open = parent.receive()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU that is there may be someone's
    import_callers_modules(opening.layout.module_files)
    try:
        profile, bounding = _open(parent, opening)
    except (Exception, SystemExit) as error:
        parent.send("failed", classify(error, on_cpu=False))
    else:
        parent.send("done", profile)
        while True:
            parent.send("done", bounding.run(parent.receive()))
    parent.receive()  # wait for the parent to end this process


def _open(parent: ParentConnection, opening: Open) -> tuple[DataProfile, Bounding]:
    settings, host = opening.settings, torch.device("cpu")
    opening.torch_settings.apply()
    torch.set_num_threads(1)  # what it computes is small, and a sweep runs several of these at once
    torch.default_generator.manual_seed(opening.seed)
    torch.compiler.set_stance("force_eager")
    reader = WorkloadReader(parent.files[0], opening.layout, host)
    parent.send("beat", (None, False))
    if (profile := opening.profile) is None:
        with left_whole((workload := reader.load()).owned(), is_copy=True):
            profile = workload.profile(settings, host)
        del workload
    tracer = Tracer(opening.gpu, opening.gpu.budget_bytes(settings.limit_bytes, settings.world_size))
    pose_as_cuda(tracer)
    if settings.world_size > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(settings.world_size))
        join_absent_ranks(settings.world_size)
    gc.collect()
    gc.freeze()  # the data stays, and collecting after each trial need not walk it
    device = TracedDevice(tracer)
    device.set_baseline()

    @contextlib.contextmanager
    def traced_workload() -> Iterator[Workload]:
        workload = TracedWorkload.of(reader.load(), tracer, opening.sharding)
        with tracer:
            yield workload

    def heartbeat(cap_bytes: int | None, is_busy: bool) -> None:
        parent.send("beat", (cap_bytes, is_busy))

    setup = TrialSetup(device, profile, traced_workload, heartbeat, settings.world_size)

    def execute(request: TrialRequest) -> TrialReply:
        return TrialExecution(setup, request).run()

    return profile, Bounding(tracer, execute)

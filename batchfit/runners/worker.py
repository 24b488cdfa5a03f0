"""What a worker process does: import, open the device, then run trials."""

import contextlib
import gc
from dataclasses import dataclass

import torch

from batchfit.core.settings import Settings
from batchfit.data.one_shot import left_whole
from batchfit.data.profile import DataProfile
from batchfit.devices import open_device
from batchfit.devices.base import DeviceSpec
from batchfit.runners import torch_settings
from batchfit.runners.pickling.workload_file import FileLayout, WorkloadReader
from batchfit.runners.process.child import ParentConnection
from batchfit.runners.worker_group import GroupMember, WorkerGroup
from batchfit.runners.worker_start import import_callers_modules
from batchfit.trial.execute import TrialSetup
from batchfit.trial.failures import classify
from batchfit.trial.timing import run_trial


@dataclass(frozen=True)
class Open:
    layout: FileLayout
    torch_settings: torch_settings.TorchSettings
    device: DeviceSpec
    settings: Settings
    member: GroupMember | None
    seed: int  # from the caller's, so that a seeded program gets the same shuffles, and the same answer, each time
    profile: DataProfile | None  # None asks this worker to make it


def serve(parent: ParentConnection) -> None:
    opening: Open = parent.receive()
    opening.torch_settings.cuda.apply()  # the user's modules may start CUDA as they load
    import_callers_modules(opening.layout.module_files)
    setup = _open(parent, opening)
    while setup:
        request = parent.receive()
        if not request.validation and not request.is_timing:
            setup.device.prefer_repeatable()
        parent.send("done", run_trial(setup, request))
    parent.receive()  # wait for the parent to end this process


def _open(parent: ParentConnection, opening: Open) -> TrialSetup | None:
    def heartbeat(cap_bytes: int | None, is_busy: bool) -> None:
        parent.send("beat", (cap_bytes, is_busy))

    try:
        device = open_device(opening.device)
        opening.torch_settings.apply()
        torch.default_generator.manual_seed(opening.seed)
        group = WorkerGroup(opening.member, device) if opening.member else None
        try:
            reader = WorkloadReader(parent.files[0], opening.layout, device.torch_device)
            gc.freeze()  # the data stays, and no collection need walk it
            workload = None if opening.profile else reader.load()
        except Exception as error:
            if not classify(error, on_cpu=False).is_fatal:
                raise
            parent.send("unreadable", f"{type(error).__name__}: {error}")
            return None
        heartbeat(None, False)
        profile = opening.profile
        if workload:
            with left_whole(workload.owned(), is_copy=True):
                profile = workload.profile(opening.settings, device.torch_device)
        assert profile is not None
        del workload
        gc.collect()
        gc.freeze()  # and so does what the scan has loaded
        device.set_baseline()
    except (Exception, SystemExit) as error:
        parent.send("failed", classify(error, on_cpu=opening.device.kind == "cpu"))
        return None
    parent.send("done", (None if opening.profile else profile, group.warnings if group else []))
    ranks = (opening.settings.world_size, group.any_rank) if group else (1, bool)
    return TrialSetup(device, profile, lambda: contextlib.nullcontext(reader.load()), heartbeat, *ranks)

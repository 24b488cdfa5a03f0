"""Where a worker runs its trials."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch

from batchfit.core.requests import TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.devices.backends import BACKENDS, open_device
from batchfit.devices.base import Device, DeviceSpec
from batchfit.devices.kinds import kind_of
from batchfit.runners.launched_ranks import LaunchedRanks
from batchfit.runners.torch_settings import TorchSettings
from batchfit.runners.worker_group import GroupMember, WorkerGroup
from batchfit.trial.workload_trial import TrialSetup, run_trial


class Station(ABC):
    """Made by the caller, who asks it for one station for each local rank, and sends each to a worker.

    The worker calls its methods once, in the order in which they stand here.
    """

    # Otherwise it only stands for a device: one worker serves every rank and every trial, and no memory is taken.
    is_real = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.warnings: list[str] = []

    def for_local_ranks(self, settings: Settings, ranks: LaunchedRanks | None) -> list["Station"]:
        """In the caller, once its own tensors have left the device."""
        return [self]

    @abstractmethod
    def prepare_imports(self, torch_settings: TorchSettings) -> None:
        """Before the user's modules load, which may start CUDA."""

    @abstractmethod
    def enter(self, torch_settings: TorchSettings, member: GroupMember | None) -> torch.device:
        """Returns where the workload's own device tensors go."""

    @abstractmethod
    def open_device(self, settings: Settings) -> Device:
        """Once the data has been scanned."""

    @abstractmethod
    def trials(self, setup: TrialSetup) -> Callable[[TrialRequest], TrialReply]: ...


class RealStation(Station):
    def __init__(self, spec: DeviceSpec) -> None:
        super().__init__(spec.name)
        self.spec = spec

    def for_local_ranks(self, settings: Settings, ranks: LaunchedRanks | None) -> list[Station]:
        names = [self.name] if ranks else local_devices(self.name, settings.world_size)
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) if ranks else len(names)
        lacks_ranks = not ranks and len(names) < settings.world_size
        if lacks_ranks:
            self.warnings.append(_fewer_ranks(self.name, len(names), settings.world_size))
        view = BACKENDS[self.spec.kind].caller_view
        return [RealStation(DeviceSpec(name, settings.limit_bytes, view(name), sharers, lacks_ranks)) for name in names]

    def prepare_imports(self, torch_settings: TorchSettings) -> None:
        torch_settings.cuda.apply()

    def enter(self, torch_settings: TorchSettings, member: GroupMember | None) -> torch.device:
        self._device = open_device(self.spec)
        torch_settings.apply()
        backend = self._device.distributed_backend
        self._group = WorkerGroup(member, self._device.torch_device, backend) if member else None
        if self._group:
            self.warnings += self._group.warnings
        return self._device.torch_device

    def open_device(self, settings: Settings) -> Device:
        return self._device

    def trials(self, setup: TrialSetup) -> Callable[[TrialRequest], TrialReply]:
        if self._group:
            setup = replace(setup, any_rank=self._group.any_rank)

        def run(request: TrialRequest) -> TrialReply:
            if not request.validation and not request.is_timing:
                self._device.prefer_repeatable()
            return run_trial(setup, request)

        return run


def local_devices(name: str, wanted: int) -> list[str]:
    """From the named one on, if there are enough."""
    if wanted == 1:
        return [name]
    kind = DeviceSpec(name).kind
    present = BACKENDS[kind].most_ranks()
    count = min(wanted, present)
    if not kind_of(name).is_numbered:
        return [kind] * count
    first = min(torch.device(name).index, present - count)
    return [f"{kind}:{index}" for index in range(first, first + count)]


def _fewer_ranks(name: str, count: int, wanted: int) -> str:
    warning = (
        f"Trials ran on {count} of world_size={wanted} ranks, as this machine has room for no more. "
        "DDP's buckets were counted, and are the same on any number of ranks; a sharded model needs less on more."
    )
    if kind_of(name).is_numbered:
        warning += (
            " NCCL's buffers for that many ranks could not be measured, so 512 MiB or 2% of the device, whichever is "
            "more, was left for them."
        )
    return warning

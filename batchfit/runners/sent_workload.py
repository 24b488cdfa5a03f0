"""A workload that has been written for other processes, and all that one needs to run it as the caller would."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from batchfit.core.requests import CallerState
from batchfit.data.one_shot import left_whole
from batchfit.runners.pickling.code import adopt_callers_code
from batchfit.runners.pickling.workload_file import FileLayout, WorkloadReader
from batchfit.runners.torch_settings import TorchSettings
from batchfit.trial.workload import Workload


@dataclass(frozen=True)
class SentWorkload:
    handle: int | str
    layout: FileLayout
    torch_settings: TorchSettings
    device_name: str
    caller: CallerState
    world_size: int = 1  # of the real run
    rank_devices: tuple[str, ...] = ()  # one for each rank that this machine runs
    backend: str | None = None  # of the caller's own process group

    def take_callers_settings(self) -> None:
        """Before the device is touched."""
        adopt_callers_code(self.layout.module_files)
        self.torch_settings.apply()

    @contextlib.contextmanager
    def loaded(self, device: torch.device) -> Iterator[Workload]:
        workload: Workload = WorkloadReader(self.handle, self.layout, device).load()
        with left_whole(workload.owned(), is_copy=True):
            yield workload

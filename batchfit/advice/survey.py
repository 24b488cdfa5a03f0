"""Find which changes apply to a run. That means building its model and reading its data, so a worker does it."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from batchfit._compat.cuda import allocator_settings
from batchfit._compat.dynamo import uncompiled
from batchfit.advice.change import Change
from batchfit.advice.checkpointing import checkpointing
from batchfit.advice.cutting import cutting
from batchfit.advice.optimizers import optimizer_changes
from batchfit.core.records import ChangeName
from batchfit.core.requests import DataFacts, SetupError
from batchfit.core.settings import Settings, taken_by
from batchfit.data import loaders
from batchfit.data.profile import DataProfile
from batchfit.devices.base import DeviceSpec
from batchfit.devices.cuda_settings import TEXT as ALLOCATOR_VARIABLE
from batchfit.estimates.gpus import Gpu
from batchfit.estimates.weightless import call_without_weights
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.report import advice_text as prose
from batchfit.report.errors import error_for
from batchfit.report.text import first_line
from batchfit.runners.choose import open_runner
from batchfit.runners.stations import RealStation
from batchfit.workloads.lightning.default_trainer import own_optimizer
from batchfit.workloads.user import UserWorkload


@dataclass(frozen=True)
class Survey(DataFacts):
    """It comes back from the worker as a look at the data does."""

    changes: tuple[Change, ...] = ()
    device_kind: str = "cuda"
    in_trainer: bool = False
    evaluates: bool = False


def survey(workload: UserWorkload, settings: Settings, device_name: str, gpu: Gpu | None) -> Survey:
    given = taken_by(UserWorkload, vars(workload))
    if gpu:
        settings = replace(settings, world_size=1, memory_limit=None, isolation="auto")
        device_name = "cpu"
    try:
        with open_runner(_Surveyed(**given, gpu=gpu), settings, RealStation(DeviceSpec(device_name))) as (_, found):
            assert isinstance(found, Survey)
            return found
    except SetupError as error:
        raise error_for(error.failure, []) from None


@dataclass
class _Surveyed(UserWorkload):
    gpu: Gpu | None = None

    def profile(self, settings: Settings, device: torch.device) -> DataProfile:
        changes: list[Change] = []
        warnings: list[str] = []

        def look(what: str, find: Callable[[], Iterable[Change | None]]) -> None:
            """One kind of change that cannot be worked out must not cost the others."""
            try:
                changes.extend(filter(None, find()))
            except Exception as error:
                said = first_line(f"{type(error).__name__}: {error}")
                warnings.append(prose.NOT_CONSIDERED.format(what=what, error=said))

        model = call_without_weights(self._model) if self.gpu else self._model()
        kind = "cuda" if self.gpu else device.type
        in_trainer = self._runs_in_trainer(model)
        data = self._data()
        if self.loop != "lean" and not in_trainer:
            changes.append(Change(ChangeName.LEAN_LOOP, prose.SAME_RESULTS, loop="lean"))
        look(ChangeName.MIXED_PRECISION, lambda: [self._mixed_precision(model, kind)])
        look(ChangeName.EXPANDABLE_SEGMENTS, lambda: [self._expandable_segments(settings)] if kind == "cuda" else [])
        if self.task == "train":
            can_replace = not loaders.lightning_instance(self.data, "LightningDataModule")
            look(prose.ANOTHER_OPTIMIZER, lambda: self._optimizer_changes(model))
            look(ChangeName.CHECKPOINTING, lambda: [checkpointing(model)])
            look(ChangeName.CUTTING, lambda: [cutting(data["data"](2)[0], settings.scan_seconds, can_replace)])
        found = Survey(
            warnings=tuple(warnings),
            changes=tuple(changes),
            device_kind=kind,
            in_trainer=in_trainer,
            evaluates=bool(data["val_data"](2)),
        )
        return DataProfile(found, {}, BatchShapes(), BatchShapes())

    def _mixed_precision(self, model: nn.Module, kind: str) -> Change | None:
        # Adapters in float32 on a model in 16 bits do not make it a float32 model.
        counts = [(p.dtype, 1 if nn.parameter.is_lazy(p) else p.numel()) for p in model.parameters()]
        in_float32 = sum(count for dtype, count in counts if dtype is torch.float32)
        if self.precision != "32-true" or 2 * in_float32 < sum(count for _, count in counts):
            return None
        if self.gpu:
            has_bf16 = self.gpu.has_bf16
        else:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if kind == "cuda" else kind != "mps"
        cost = prose.IN_BFLOAT16 if has_bf16 else prose.IN_FLOAT16
        return Change(ChangeName.MIXED_PRECISION, cost, precision="bf16-mixed" if has_bf16 else "16-mixed")

    def _expandable_segments(self, settings: Settings) -> Change | None:
        now = os.environ.get(ALLOCATOR_VARIABLE) or os.environ.get("PYTORCH_ALLOC_CONF", "")
        if not self.gpu:
            if sys.platform == "win32" or torch.cuda.get_allocator_backend() != "native":  # they have none
                return None
            if (in_force := allocator_settings())["expandable_segments"]:
                return None
            now = in_force[ALLOCATOR_VARIABLE]  # the user's code may have set them
        others = [one for one in now.replace(" ", "").split(",") if one and one != "expandable_segments:False"]
        if {"expandable_segments:True", "backend:cudaMallocAsync"} & set(others):
            return None
        obstacle = prose.NEEDS_PROCESS if settings.isolation == "none" else ""
        if self.gpu:
            obstacle = prose.NOT_TRACEABLE
        wanted = ",".join([*others, "expandable_segments:True"])
        return Change(ChangeName.EXPANDABLE_SEGMENTS, prose.SAME_RESULTS, allocator_settings=wanted, obstacle=obstacle)

    def _optimizer_changes(self, model: nn.Module) -> Iterator[Change]:
        source = self.optimizer
        own = None
        if loaders.lightning_instance(module := uncompiled(model), "LightningModule"):
            if not module.automatic_optimization:  # it may have several
                return
            own = None if source else own_optimizer(module)
        source = source or own or torch.optim.AdamW
        optimizer = source if isinstance(source, torch.optim.Optimizer) else source(model.parameters())
        yield from optimizer_changes(optimizer, model, is_modules_own=own is not None)

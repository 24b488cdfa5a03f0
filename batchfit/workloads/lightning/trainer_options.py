"""What a trial's Trainer takes from the user's: everything that uses memory, and nothing that writes."""

from __future__ import annotations

import copy
import importlib
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from batchfit._compat import lightning
from batchfit.core.errors import InputError
from batchfit.data.reachable import is_users

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

# Callbacks that hold no tensors, and that write, print, stop the run or tune.
_LEFT_OUT = {
    "BasePredictionWriter",
    "BatchSizeFinder",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LearningRateFinder",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "SaveConfigCallback",
    "SpikeDetection",
    "ThroughputMonitor",
    "Timer",
}
_TIMETABLE = (
    "check_val_every_n_epoch",
    "limit_predict_batches",
    "limit_test_batches",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
    "val_check_interval",
)
# Lightning's own callbacks whose late memory short trials bring forward.
_BROUGHT_FORWARD = ("BaseFinetuning", "StochasticWeightAveraging", "WeightAveraging")


def is_a(value: object, *class_names: str) -> bool:
    """By name, which covers both packages and needs no optional import."""
    return any(kind.__name__ in class_names and "lightning" in kind.__module__ for kind in type(value).__mro__)


def callbacks_of(trainer: Trainer, class_name: str) -> list[Any]:
    return [callback for callback in vars(trainer)["callbacks"] if is_a(callback, class_name)]


def trial_callbacks(callbacks: Sequence[Callback] | Callback | None) -> list[Callback]:
    several = callbacks if isinstance(callbacks, Sequence) else [callbacks] if callbacks else []
    return [callback for callback in several if not is_a(callback, *_LEFT_OUT)]


def check_strategy(trainer: Trainer) -> None:
    kind = type(trainer.strategy)
    if kind.__name__ not in ("SingleDeviceStrategy", "DDPStrategy") or "lightning" not in kind.__module__:
        raise InputError(f"batchfit supports one device and DDP, not the {kind.__name__} that this Trainer uses.")


@dataclass
class TrainerOptions:
    package: str
    arguments: dict[str, Any] = field(default_factory=dict)
    callbacks: list[Callback] = field(default_factory=list)
    precision_plugin: object = None
    ddp_options: dict[str, object] = field(default_factory=dict)
    has_logger: bool = True
    epoch: int = 0
    timetable: dict[str, Any] = field(default_factory=dict)  # when things happen; short trials have their own

    @classmethod
    def of(cls, trainer: Trainer, package: str) -> TrainerOptions:
        names = ("gradient_clip_val", "gradient_clip_algorithm", "max_epochs", "max_steps")
        options = {name: getattr(trainer, name) for name in names}
        options |= {"inference_mode": trainer.validate_loop.inference_mode, **lightning.hidden_options(trainer)}
        if trainer.limit_val_batches == 0:
            options["limit_val_batches"] = 0
        ddp_options = lightning.ddp_options(trainer.strategy) if is_a(trainer.strategy, "DDPStrategy") else {}
        callbacks = trial_callbacks(callbacks_of(trainer, "Callback"))
        timetable = {name: getattr(trainer, name) for name in _TIMETABLE if getattr(trainer, name) != math.inf}
        # Only the part of the Trainer that picks the strategy keeps this argument.
        shares_out = all(getattr(part, "use_distributed_sampler", True) for part in vars(trainer).values())
        timetable["use_distributed_sampler"] = shares_out
        timetable.setdefault("num_sanity_val_steps", -1)  # Lightning stores that argument as infinity
        return cls(
            package,
            options,
            callbacks,
            trainer.precision_plugin,
            ddp_options,
            bool(trainer.loggers),
            trainer.current_epoch,
            timetable,
        )

    def late_callback(self) -> str | None:
        """An installed one that short trials know nothing of. The user's own are read."""
        unknown = (one for one in self.callbacks if not is_users(one) and not is_a(one, *_BROUGHT_FORWARD))
        return next((type(one).__name__ for one in unknown), None)

    def real_steps(self, batches_in_epoch: int | None, accumulation_steps: int) -> int | None:
        epochs = self.arguments.get("max_epochs") or -1
        steps = self.arguments.get("max_steps", -1)
        limit = self.timetable.get("limit_train_batches", 1.0)
        limits = [steps] if steps > 0 else []
        if batches_in_epoch and epochs > 0:
            used = min(limit, batches_in_epoch) if isinstance(limit, int) else int(limit * batches_in_epoch)
            limits.append((epochs - self.epoch) * math.ceil(used / accumulation_steps))
        return min(limits, default=None)

    def build(self, device: torch.device, folder: str, callback: Callback, **options: object) -> Trainer:
        pl = importlib.import_module(self.package)
        options = {"num_sanity_val_steps": 0, "use_distributed_sampler": False} | self.arguments | options
        if self.precision_plugin is not None:
            options["plugins"] = [copy.deepcopy(self.precision_plugin)]
        if dist.is_available() and dist.is_initialized():
            options["strategy"] = self._ddp_strategy(pl, device)
        else:
            options["devices"] = [device.index] if device.type == "cuda" else 1
        muted = logging.root.manager.disable
        logging.disable(max(muted, logging.INFO))  # every Trainer announces its hardware
        try:
            trainer = pl.Trainer(
                accelerator={"xla": "tpu"}.get(device.type, device.type),
                callbacks=[*self.callbacks, callback],
                logger=_silent_logger(self.package, folder) if self.has_logger else False,
                default_root_dir=folder,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
                **options,
            )
        finally:
            logging.disable(muted)
        trainer.save_checkpoint = lambda *_, **__: None
        progress = trainer.fit_loop.epoch_progress.current
        progress.processed = progress.completed = self.epoch
        return trainer

    def _ddp_strategy(self, pl: ModuleType, device: torch.device) -> object:
        environments = importlib.import_module(f"{self.package}.plugins.environments")

        class JoinedGroup(environments.LightningEnvironment):  # type: ignore[name-defined]
            """The workers have formed their group already."""

            creates_processes_externally = True

            def world_size(self) -> int:
                return dist.get_world_size()

            def global_rank(self) -> int:
                return dist.get_rank()

            def local_rank(self) -> int:
                return int(os.environ["LOCAL_RANK"])

        devices = [device] * int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
        return pl.strategies.DDPStrategy(
            parallel_devices=devices, cluster_environment=JoinedGroup(), **self.ddp_options
        )


def _silent_logger(package: str, folder: str) -> object:
    class SilentLogger(importlib.import_module(f"{package}.loggers.logger").DummyLogger):  # type: ignore[misc]
        root_dir = save_dir = log_dir = folder

    return SilentLogger()

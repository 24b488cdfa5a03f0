"""A Trainer's run as a workload."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from batchfit._compat.lightning import data_source
from batchfit.core.errors import InputError
from batchfit.core.settings import Settings
from batchfit.data.loaders import Loader
from batchfit.data.profile import DataProfile, longest, profile_data
from batchfit.data.source import BatchSource
from batchfit.report import following
from batchfit.report.lightning import IGNORED_SIZE
from batchfit.trial.workload import RealRun, StopTrainer, TrialContext, Workload
from batchfit.workloads.lightning.data import LoaderTree, resized_loaders, set_size, skip_set_up, within_length
from batchfit.workloads.lightning.run import TrainerRun
from batchfit.workloads.lightning.session import run_trainer, run_whole
from batchfit.workloads.lightning.trainer_options import TrainerOptions

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer

_HOOKS = {"fit": "train_dataloader", "val": "val_dataloader", "validate": "val_dataloader"}
_PREPARED = "_batchfit_prepared"


@dataclass
class TrainerWorkload(Workload):
    model: LightningModule
    datamodule: LightningDataModule | None
    loaders: dict[str, object]  # those passed straight to the Trainer, by the argument's name
    trainer: TrainerOptions
    stage: str
    batch_arg_name: str
    include_frozen: bool
    datamodule_is_set_up: bool
    optimizers: Sequence[
        torch.optim.Optimizer
    ] = ()  # the run's own, if it has begun: trials make theirs, and these wait on the host

    def owned(self) -> list[object]:
        return [self.model, self.datamodule, *self.trainer.callbacks, *self.optimizers]

    def user_code(self) -> list[object]:
        return [self.model, *self.trainer.callbacks]

    def data_code(self) -> list[object]:
        return [self.datamodule, self.loaders]

    def known_change(self) -> str:
        if self.trainer.timetable.get("reload_dataloaders_every_n_epochs") and self.stage == "fit":
            return following.RELOADS
        return following.FOREIGN_CALLBACK.format(name=name) if (name := self.trainer.late_callback()) else ""

    def real_steps(self, batches_in_epoch: int | None, accumulation_steps: int) -> int | None:
        return (
            self.trainer.real_steps(batches_in_epoch, accumulation_steps) if self.stage == "fit" else batches_in_epoch
        )

    def run_whole(self, run: RealRun) -> None:
        set_size(self.model, self.datamodule, self.batch_arg_name, run.size)
        package = self.trainer.package
        self.loaders = {name: resized_loaders(given, package, run.size) for name, given in self.loaders.items()}
        run_whole(self.trainer, self.model, self.stage, self._data(), run)

    def profile(self, settings: Settings, device: torch.device) -> DataProfile:
        found: list[DataProfile] = []

        def scan(trainer: Trainer) -> None:
            stages = [self.stage, *(["val"] if self.stage == "fit" and trainer.enable_validation else [])]
            sources = {_hook(stage): partial(self._loaders, trainer, stage) for stage in stages}
            found.append(profile_data(sources, settings, exact=settings.target_batch_size is not None))
            raise StopTrainer

        def setup(trainer: Trainer, *_: object, **__: object) -> None:
            # By then every setup hook has run, and the model has not yet moved.
            trainer.strategy.setup = scan

        run_trainer(self.trainer, self.model, self.stage, self._data(), device, {"setup": setup})
        return found[0]

    def run(self, trial: TrialContext) -> None:
        size = trial.request.size

        def sources_for(trainer: Trainer, stage: str) -> tuple[LoaderTree, list[BatchSource]] | None:
            if not (scans := trial.profile.scans.get(_hook(stage))):
                return None
            tree = self._tree(trainer, stage, size)
            searched = longest(scans) if stage == self.stage else None
            return tree, [
                BatchSource(within_length(loader, scan.length), scan, size, must_fill=index == searched)
                for index, (loader, scan) in enumerate(zip(tree.loaders, scans, strict=True))
            ]

        if IGNORED_SIZE in trial.profile.facts.warnings and self.datamodule is not None:
            vars(self.datamodule).pop(_PREPARED, None)  # its ``setup`` may read the size, and ``fit`` calls that again
        set_size(self.model, self.datamodule, self.batch_arg_name, size)
        TrainerRun(self.trainer, self.model, trial, sources_for, self.include_frozen).run(self.stage, self._data())

    def _data(self) -> dict[str, object]:
        datamodule = self.datamodule
        if datamodule is None:
            return self.loaders
        # A datamodule outlives trials, so that its data is loaded once in each worker.
        if self.datamodule_is_set_up or vars(datamodule).get(_PREPARED):
            skip_set_up(datamodule)
        vars(datamodule)[_PREPARED] = True
        return {"datamodule": datamodule}

    def _tree(self, trainer: Trainer, stage: str, size: int) -> LoaderTree:
        set_size(self.model, self.datamodule, self.batch_arg_name, size)
        source = data_source(trainer, stage)
        if not source.is_defined():
            raise InputError(f"There is no {_hook(stage)}: define it, or pass the loaders.")
        given = source.dataloader()
        given = given if source.is_module() else resized_loaders(given, self.trainer.package, size)
        return LoaderTree.of([] if given is None else given, self.trainer.package, training=stage == "fit")

    def _loaders(self, trainer: Trainer, stage: str, size: int) -> list[Loader]:
        return self._tree(trainer, stage, size).loaders


def _hook(stage: str) -> str:
    return _HOOKS.get(stage, f"{stage}_dataloader")

"""A Trainer's run as a workload."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from batchfit.errors import InputError
from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.settings import Settings
from batchfit.workloads.base import Survey, Workload
from batchfit.workloads.feed import Feed
from batchfit.workloads.lightning.data import Nest, resized_nest, set_size
from batchfit.workloads.lightning.drive import Drive
from batchfit.workloads.lightning.recipe import Recipe
from batchfit.workloads.lightning.session import loop_of, run_trainer
from batchfit.workloads.served import Finished
from batchfit.workloads.survey import longest, survey_sources

_HOOKS = {"fit": "train_dataloader", "val": "val_dataloader", "validate": "val_dataloader"}
_PREPARED = "_batchfit_prepared"


@dataclass
class TrainerWorkload(Workload):
    model: Any
    datamodule: Any
    loaders: dict[str, Any]  # those passed straight to the Trainer, by the argument's name
    trainer: Recipe
    stage: str
    batch_arg_name: str
    include_frozen: bool
    datamodule_is_set_up: bool
    optimizers: Any = ()  # the run's own, if it has begun: trials make theirs, and these wait on the host

    def owned(self) -> list[Any]:
        return [self.model, self.datamodule, *self.trainer.callbacks, *self.optimizers]

    def survey(self, settings: Settings, device: torch.device) -> Survey:
        found: list[Survey] = []

        def scan(trainer: Any) -> None:
            stages = [self.stage, *(["val"] if self.stage == "fit" and trainer.enable_validation else [])]
            sources = {_hook(stage): partial(self._loaders, trainer, stage) for stage in stages}
            found.append(survey_sources(sources, settings, exact=settings.target_batch_size is not None))
            raise Finished

        def setup(trainer: Any, *_: Any, **__: Any) -> None:
            # By then every setup hook has run, and the model has not yet moved.
            trainer.strategy.setup = scan

        run_trainer(self.trainer, self.model, self.stage, self._data(), device, {"setup": setup})
        return found[0]

    def run(self, job: Job, survey: Survey, meter: Meter) -> None:
        def feeds_for(trainer: Any, stage: str) -> tuple[Nest, list[Feed]] | None:
            if not (scans := survey.scans.get(_hook(stage))):
                return None
            nest = self._nest(trainer, stage, job.size)
            searched = longest(scans) if stage == self.stage else None
            return nest, [
                Feed(loader, scan, job.size, meter, must_fill=index == searched)
                for index, (loader, scan) in enumerate(zip(nest.loaders, scans, strict=True))
            ]

        set_size(self.model, self.datamodule, self.batch_arg_name, job.size)
        Drive(self.trainer, self.model, job, meter, feeds_for, self.include_frozen).run(self.stage, self._data())

    def _data(self) -> dict[str, Any]:
        datamodule = self.datamodule
        if datamodule is None:
            return self.loaders
        # A datamodule outlives trials, so that its data is loaded once in each worker.
        if self.datamodule_is_set_up or vars(datamodule).get(_PREPARED):
            datamodule.prepare_data = datamodule.setup = lambda *_, **__: None
        vars(datamodule)[_PREPARED] = True
        return {"datamodule": datamodule}

    def _nest(self, trainer: Any, stage: str, size: int) -> Nest:
        set_size(self.model, self.datamodule, self.batch_arg_name, size)
        source = loop_of(trainer, stage)._data_source
        if not source.is_defined():
            raise InputError(f"There is no {_hook(stage)}: define it, or pass the loaders.")
        given = source.dataloader()
        given = given if source.is_module() else resized_nest(given, self.trainer.package, size)
        return Nest.of([] if given is None else given, self.trainer.package, training=stage == "fit")

    def _loaders(self, trainer: Any, stage: str, size: int) -> list[Any]:
        return self._nest(trainer, stage, size).loaders


def _hook(stage: str) -> str:
    return _HOOKS.get(stage, f"{stage}_dataloader")

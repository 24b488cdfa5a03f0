"""A LightningModule passed to ``find_batch_size``: its own steps, in a default Trainer."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from batchfit._compat.dynamo import uncompiled
from batchfit.core.errors import InputError
from batchfit.data.loaders import Loader, defines, length_of, lightning_instance
from batchfit.data.source import BatchSource
from batchfit.recording.recording import Notes
from batchfit.report import messages
from batchfit.trial.workload import UNKNOWN_EPOCHS, RealRun, TrialContext
from batchfit.workloads.lightning.data import LoaderTree, skip_set_up
from batchfit.workloads.lightning.run import TrainerRun
from batchfit.workloads.lightning.session import run_whole
from batchfit.workloads.lightning.trainer_options import TrainerOptions
from batchfit.workloads.optimizers import blank_like
from batchfit.workloads.plain import OptimizerSource


@dataclass
class DefaultTrainer:
    model: Any
    optimizer: OptimizerSource
    precision: str
    datamodule: object
    notes: Notes

    def train(self, trial: TrialContext, source: BatchSource, evaluation: list[BatchSource]) -> None:
        evaluation = evaluation if defines(uncompiled(self.model), "validation_step") else []
        data = self._fit_data(source.loader, [other.loader for other in evaluation])
        self._run(trial, "fit", {"fit": [source], "val": evaluation}, data, limit_val_batches=None if evaluation else 0)

    def evaluate(self, trial: TrialContext, sources: list[BatchSource]) -> None:
        stage = self._evaluation_stage()
        self._run(trial, stage, {stage: sources}, {"dataloaders": _one_or_several([one.loader for one in sources])})

    def run_whole(self, run: RealRun, task: str, loader: Loader, others: list[Loader]) -> None:
        stage = self._evaluation_stage()
        data = {"dataloaders": _one_or_several([loader, *others])}
        if task == "train":
            others = others if defines(uncompiled(self.model), "validation_step") else []
            stage = "fit"
            data = self._fit_data(loader, others)
            if (
                datamodule := data.get("datamodule")
            ) is not None:  # its own loaders are not yet resized, shared out or bucketed
                vars(datamodule).update(
                    train_dataloader=lambda: loader, val_dataloader=lambda: _one_or_several(others) or []
                )
        # Two epochs show whether a pile is let go.
        steps_in_epoch = (length_of(loader) or run.least_steps or 1) / run.accumulation_steps
        epochs = max(UNKNOWN_EPOCHS, math.ceil(run.least_steps / steps_in_epoch)) if run.least_steps else 2
        options = self._options(max_epochs=epochs, limit_val_batches=None if others or task != "train" else 0)
        run_whole(options, self.model, stage, data, run)

    def _fit_data(self, loader: Loader, others: list[Loader]) -> dict[str, object]:
        module: Any = uncompiled(self.model)
        if not defines(module, "training_step"):
            raise InputError("model is a LightningModule with no training_step. Define one, or pass step.")
        if isinstance(optimizer := self.optimizer, Optimizer):
            module.configure_optimizers = lambda: blank_like(optimizer)
        elif optimizer is not None:
            module.configure_optimizers = lambda: optimizer(module.parameters())
        elif not defines(module, "configure_optimizers"):
            module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters())
            self.notes.assumptions.append(messages.DEFAULT_OPTIMIZER)
        if self.datamodule is None:
            return {"train_dataloaders": loader, "val_dataloaders": _one_or_several(others)}
        # The module may look at it, and its batch-transfer hooks apply. It has been set up already.
        return {"datamodule": skip_set_up(copy.copy(self.datamodule))}

    def _evaluation_stage(self) -> str:
        stages = {"validation_step": "validate", "test_step": "test"}
        return next((stage for hook, stage in stages.items() if defines(uncompiled(self.model), hook)), "predict")

    def _options(self, **arguments: object) -> TrainerOptions:
        package = lightning_instance(uncompiled(self.model), "LightningModule") or ""
        return TrainerOptions(package, {"precision": self.precision, "max_epochs": 1000, **arguments})

    def _run(
        self,
        trial: TrialContext,
        stage: str,
        sources: dict[str, list[BatchSource]],
        data: dict[str, object],
        **arguments: object,
    ) -> None:
        options = self._options(**arguments)

        def sources_for(trainer: object, name: str) -> tuple[LoaderTree, list[BatchSource]] | None:
            placeholders = [range(1) for _ in sources[name]]  # a loader may itself be a list of batches
            given = placeholders[0] if len(placeholders) == 1 else placeholders
            return (LoaderTree.of(given, options.package, name == "fit"), sources[name]) if placeholders else None

        TrainerRun(options, self.model, trial, sources_for, include_frozen=False).run(stage, data)


def _one_or_several(found: list[Loader]) -> object:
    return found[0] if len(found) == 1 else found or None


def own_optimizer(module: Any) -> Callable[[object], Optimizer] | None:
    """For the plain loop, which a ``step`` argument asks for."""

    def first(_: object) -> Optimizer:
        found = module.configure_optimizers()
        while isinstance(found, (list, tuple, dict)):
            found = found["optimizer"] if isinstance(found, dict) else found[0]
        return found

    return first if defines(module, "configure_optimizers") else None

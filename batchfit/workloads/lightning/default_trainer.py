"""A LightningModule passed to ``find_batch_size``: its own steps, in a default Trainer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from batchfit._compat.dynamo import uncompiled
from batchfit.core.errors import InputError
from batchfit.data.loaders import defines, lightning_instance
from batchfit.data.source import BatchSource
from batchfit.report import messages
from batchfit.trial.workload import TrialContext
from batchfit.workloads.lightning.data import LoaderTree, skip_set_up
from batchfit.workloads.lightning.run import TrainerRun
from batchfit.workloads.lightning.trainer_options import TrainerOptions
from batchfit.workloads.optimizers import blank_like
from batchfit.workloads.plain import OptimizerSource


@dataclass
class DefaultTrainer:
    model: Any
    optimizer: OptimizerSource
    precision: str
    trial: TrialContext

    def train(self, source: BatchSource, evaluation: list[BatchSource], datamodule: object) -> None:
        module: Any = uncompiled(self.model)
        if not defines(module, "training_step"):
            raise InputError("model is a LightningModule with no training_step. Define one, or pass step.")
        if isinstance(optimizer := self.optimizer, Optimizer):
            module.configure_optimizers = lambda: blank_like(optimizer)
        elif optimizer is not None:
            module.configure_optimizers = lambda: optimizer(module.parameters())
        elif not defines(module, "configure_optimizers"):
            module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters())
            self.trial.notes.assumptions.append(messages.DEFAULT_OPTIMIZER)

        evaluation = evaluation if defines(module, "validation_step") else []
        data = {"train_dataloaders": source.loader, "val_dataloaders": _loaders(evaluation)}
        if datamodule is not None:
            # The module may look at it, and its batch-transfer hooks apply. It has been set up already.
            data = {"datamodule": skip_set_up(copy.copy(datamodule))}
        self._run("fit", {"fit": [source], "val": evaluation}, data, limit_val_batches=None if evaluation else 0)

    def evaluate(self, sources: list[BatchSource]) -> None:
        stages = {"validation_step": "validate", "test_step": "test"}
        stage = next((stage for hook, stage in stages.items() if defines(uncompiled(self.model), hook)), "predict")
        self._run(stage, {stage: sources}, {"dataloaders": _loaders(sources)})

    def _run(
        self, stage: str, sources: dict[str, list[BatchSource]], data: dict[str, object], **options: object
    ) -> None:
        package = lightning_instance(uncompiled(self.model), "LightningModule") or ""

        def sources_for(trainer: object, name: str) -> tuple[LoaderTree, list[BatchSource]] | None:
            placeholders = [range(1) for _ in sources[name]]  # a loader may itself be a list of batches
            given = placeholders[0] if len(placeholders) == 1 else placeholders
            return (LoaderTree.of(given, package, name == "fit"), sources[name]) if placeholders else None

        trainer = TrainerOptions(package, {"precision": self.precision, "max_epochs": 1000, **options})
        TrainerRun(trainer, self.model, self.trial, sources_for, include_frozen=False).run(stage, data)


def _loaders(sources: list[BatchSource]) -> object:
    found = [source.loader for source in sources]
    return found[0] if len(found) == 1 else found or None


def own_optimizer(module: Any) -> Callable[[object], Optimizer] | None:
    """For the plain loop, which a ``step`` argument asks for."""

    def first(_: object) -> Optimizer:
        found = module.configure_optimizers()
        while isinstance(found, (list, tuple, dict)):
            found = found["optimizer"] if isinstance(found, dict) else found[0]
        return found

    return first if defines(module, "configure_optimizers") else None

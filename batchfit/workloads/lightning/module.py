"""A LightningModule passed to ``find_batch_size``: its own steps, in a default Trainer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from batchfit.errors import InputError
from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.workloads.feed import Feed
from batchfit.workloads.lightning.data import Nest
from batchfit.workloads.lightning.drive import Drive
from batchfit.workloads.lightning.recipe import Recipe
from batchfit.workloads.loaders import defines, lightning_instance
from batchfit.workloads.optimizers import blank_like
from batchfit.workloads.user import UserWorkload


def run_module(module: Any, feeds: list[Feed], given_by: UserWorkload, job: Job, meter: Meter) -> None:
    """``feeds`` are the data's, then the validation data's."""
    compiled, module = module, getattr(module, "_orig_mod", module)
    package = lightning_instance(module, "LightningModule") or ""
    task = given_by.task
    if task == "train":
        if not defines(module, "training_step"):
            raise InputError("model is a LightningModule with no training_step. Define one, or pass step.")
        _use_optimizer(module, given_by.optimizer, meter)
        stage, by_stage = "fit", {"fit": feeds[:1], "val": feeds[1:] if defines(module, "validation_step") else []}
    else:
        steps = {"validation_step": "validate", "test_step": "test"}
        stage = next((stage for step, stage in steps.items() if defines(module, step)), "predict")
        by_stage = {stage: feeds}

    def given(name: str) -> Any:
        found = [feed.loader for feed in by_stage[name]]
        return found[0] if len(found) == 1 else found or None

    def feeds_for(trainer: Any, name: str) -> tuple[Nest, list[Feed]] | None:
        if not by_stage[name]:
            return None
        placeholders = [range(1) for _ in by_stage[name]]  # a loader may itself be a list of batches
        return Nest.of(placeholders if placeholders[1:] else placeholders[0], package, name == "fit"), by_stage[name]

    data = {"dataloaders": given(stage)} if task == "eval" else {"train_dataloaders": given("fit")}
    if task == "train" and given_by.val_data is None and lightning_instance(given_by.data, "LightningDataModule"):
        # The module may look at it, and its batch-transfer hooks apply. It has been set up already.
        data = {"datamodule": copy.copy(given_by.data)}
        data["datamodule"].prepare_data = data["datamodule"].setup = lambda *_, **__: None
    elif task == "train":
        data["val_dataloaders"] = given("val")
    options: dict[str, Any] = {"precision": given_by.precision, "max_epochs": 1000}
    if task == "train" and not by_stage["val"]:
        options["limit_val_batches"] = 0
    Drive(Recipe(package, options), compiled, job, meter, feeds_for, include_frozen=False).run(stage, data)


def own_optimizer(module: Any) -> Callable[[Any], Optimizer] | None:
    """For the plain loop, which a ``step`` argument asks for."""

    def first(_: Any) -> Optimizer:
        found = module.configure_optimizers()
        while isinstance(found, (list, tuple, dict)):
            found = found["optimizer"] if isinstance(found, dict) else found[0]
        return found

    return first if defines(module, "configure_optimizers") else None


def _use_optimizer(module: Any, optimizer: Any, meter: Meter) -> None:
    if isinstance(optimizer, Optimizer):
        module.configure_optimizers = lambda: blank_like(optimizer)
    elif optimizer is not None:
        module.configure_optimizers = lambda: optimizer(module.parameters())
    elif not defines(module, "configure_optimizers"):
        module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters())
        meter.assume("optimizer: AdamW (the default)")

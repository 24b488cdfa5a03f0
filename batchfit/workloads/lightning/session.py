"""Run a trial's Trainer, and stop it without the hooks that a finished or failed run would call."""

from __future__ import annotations

import importlib
import tempfile
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from batchfit._compat.lightning import restore_signal_handlers, set_launcher
from batchfit.trial.workload import RealRun, StopTrainer
from batchfit.workloads.lightning.trainer_options import TrainerOptions, trial_callbacks

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def run_trainer(
    options: TrainerOptions,
    module: LightningModule,
    stage: str,
    data: dict[str, object],
    device: torch.device,
    hooks: dict[str, Callable[..., None]],
    **arguments: object,
) -> None:
    """Call ``trainer.<stage>(module, **data)``, with ``hooks`` as one more callback."""
    callback = importlib.import_module(options.package).Callback()
    vars(callback).update(hooks)
    own_callbacks = module.configure_callbacks()
    module.configure_callbacks = lambda: trial_callbacks(own_callbacks)
    errors: list[BaseException] = []

    def launch(function: Callable[..., object], *positional: object, trainer: Trainer, **named: object) -> None:
        # Lightning runs the loop through its strategy's launcher, inside the handler that calls those hooks.
        try:
            function(*positional, **named)
        except StopTrainer:
            pass
        except BaseException as error:
            errors.append(error)

    with tempfile.TemporaryDirectory(prefix="batchfit-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about this Trainer, not the user's
        trainer = options.build(device, folder, callback, **arguments)
        set_launcher(trainer, launch)
        try:
            getattr(trainer, stage)(module, **data)
        finally:
            restore_signal_handlers(trainer)
            if (datamodule := getattr(trainer, "datamodule", None)) is not None:
                datamodule.trainer = None  # it outlives the trial, and would keep the model alive
    if errors:
        raise errors.pop()


def run_whole(
    options: TrainerOptions, module: LightningModule, stage: str, data: dict[str, object], run: RealRun
) -> None:
    accumulation = run.accumulation_steps if module.automatic_optimization else 1
    run_trainer(options, module, stage, data, run.device, {}, accumulate_grad_batches=accumulation, **options.timetable)

"""Run a trial's Trainer, and stop it without the hooks that a finished or failed run would call."""

from __future__ import annotations

import importlib
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch

from batchfit.workloads.lightning.recipe import Recipe, trial_callbacks
from batchfit.workloads.served import Finished


class _Launcher:
    """Lightning runs the loop through its strategy's launcher, inside the handler that calls those hooks."""

    error: BaseException | None = None

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Any, **named: Any) -> None:
        try:
            function(*arguments, **named)
        except Finished:
            pass
        except BaseException as error:
            self.error = error


def run_trainer(
    recipe: Recipe,
    module: Any,
    stage: str,
    data: dict[str, Any],
    device: torch.device,
    hooks: dict[str, Callable[..., None]],
    **options: Any,
) -> None:
    """Call ``trainer.<stage>(module, **data)``, with ``hooks`` as one more callback."""
    driver = importlib.import_module(recipe.package).Callback()
    vars(driver).update(hooks)
    own_callbacks = module.configure_callbacks()
    module.configure_callbacks = lambda: trial_callbacks(own_callbacks)
    launcher = _Launcher()
    with tempfile.TemporaryDirectory(prefix="batchfit-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about this Trainer, not the user's
        trainer = recipe.build(device, folder, driver, **options)
        trainer.strategy._launcher = launcher
        try:
            getattr(trainer, stage)(module, **data)
        finally:
            trainer._signal_connector.teardown()
            if trainer.datamodule is not None:
                trainer.datamodule.trainer = None  # it outlives the trial, and would keep the model alive
    if launcher.error:
        raise launcher.error


def loop_of(trainer: Any, stage: str) -> Any:
    """``stage`` is a Trainer method's name, or "val" for the validation inside ``fit``."""
    return trainer.fit_loop.epoch_loop.val_loop if stage == "val" else getattr(trainer, f"{stage}_loop")

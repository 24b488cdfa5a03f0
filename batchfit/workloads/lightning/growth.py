"""Bring forward the memory that a Lightning run takes only in later epochs."""

from __future__ import annotations

from typing import Any

from batchfit.workloads.lightning.recipe import is_a
from batchfit.workloads.optimizers import held_parameters

_MOST_EPOCHS = 1000


def start_averaging_now(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if is_a(callback, "StochasticWeightAveraging"):
            callback._swa_epoch_start = trainer.current_epoch + 1


def release_frozen(trainer: Any, module: Any) -> int:
    """Unfreeze what a fine-tuning callback will release, or an optimizer holds. Returns how many values that is."""
    frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
    last_epoch = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else _MOST_EPOCHS
    for callback in trainer.callbacks:
        if is_a(callback, "BaseFinetuning"):
            for epoch in range(trainer.current_epoch + 1, min(last_epoch, trainer.current_epoch + _MOST_EPOCHS)):
                for optimizer in trainer.optimizers:
                    callback.finetune_function(module, epoch, optimizer)
            callback.finetune_function = lambda *_: None
    for parameter in held_parameters(trainer.optimizers):
        if parameter.is_floating_point():
            parameter.requires_grad_(True)
    return sum(parameter.numel() for parameter in frozen if parameter.requires_grad)

"""Bring forward the memory that a Lightning run takes only in later epochs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from batchfit._compat.lightning import set_averaging_start
from batchfit.trial.model_sizes import held_parameters
from batchfit.workloads.lightning.trainer_options import callbacks_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_MOST_EPOCHS = 1000  # Lightning's own default, where no end is given


def start_averaging_now(trainer: Trainer) -> None:
    for callback in callbacks_of(trainer, "StochasticWeightAveraging"):
        set_averaging_start(callback, trainer.current_epoch + 1)


def release_frozen(trainer: Trainer, module: LightningModule) -> int:
    """Unfreeze what a fine-tuning callback will release, or an optimizer holds. Returns how many values that is."""
    frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
    last_epoch = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else _MOST_EPOCHS
    for callback in callbacks_of(trainer, "BaseFinetuning"):
        for epoch in range(trainer.current_epoch + 1, min(last_epoch, trainer.current_epoch + _MOST_EPOCHS)):
            for optimizer in trainer.optimizers:
                callback.finetune_function(module, epoch, optimizer)
        callback.finetune_function = lambda *_: None
    for parameter in held_parameters(trainer.optimizers):
        if parameter.is_floating_point():
            parameter.requires_grad_(True)
    return sum(parameter.numel() for parameter in frozen if parameter.requires_grad)

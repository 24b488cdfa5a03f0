"""Private parts of the Hugging Face Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

RUN_STATE = {"_memory_tracker", "_eval_dataloaders"}


def set_batch_size(trainer: Trainer, size: int) -> None:
    trainer.args.per_device_train_batch_size = trainer.args.per_device_eval_batch_size = size
    trainer._train_batch_size = size
    vars(trainer).pop("_eval_dataloaders", None)


def forget_devices(args: TrainingArguments) -> None:
    for name in [name for name in vars(args) if name.endswith("_setup_devices")]:
        del vars(args)[name]
    args.distributed_state = None

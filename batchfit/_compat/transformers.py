"""Private parts of the Hugging Face Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


def set_training_size(trainer: Trainer, size: int) -> None:
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = size


def set_evaluation_size(trainer: Trainer, size: int) -> None:
    trainer.args.per_device_eval_batch_size = size
    forget_evaluation_loaders(trainer)


def forget_evaluation_loaders(trainer: Trainer) -> None:
    """Those with persistent workers are cached. Some subclasses rely on the cache being there."""
    if hasattr(trainer, "_eval_dataloaders"):
        trainer._eval_dataloaders = {}


def forget_memory_tracker(trainer: Trainer) -> None:
    """One that is switched on resets the device's peak, which trials read."""
    trainer._memory_tracker = type(trainer._memory_tracker)(skip_memory_metrics=True)


def forget_devices(args: TrainingArguments) -> None:
    for name in [name for name in vars(args) if name.endswith("_setup_devices")]:
        del vars(args)[name]
    args.distributed_state = None

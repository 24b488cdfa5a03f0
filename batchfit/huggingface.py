"""Size a ``transformers.Trainer``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from batchfit.errors import InputError
from batchfit.extras import require
from batchfit.report.progress import Progress
from batchfit.result import Result
from batchfit.search.space import Space
from batchfit.settings import Settings

__all__ = ["tune"]


def tune(
    trainer: Any,
    *,
    target_batch_size: int | None = None,
    memory_limit: int | str | None = None,
    margin: float = 0.05,
    mode: str = "auto",
    progress: bool = True,
) -> Result:
    """Set the Trainer's per-device sizes and accumulation so that its effective batch fits, and stays the same.

    ``target_batch_size`` is by default the one that the Trainer's arguments ask for: per-device size × accumulation
    steps × ranks. The other options are those of ``find_batch_size``.
    """
    if not isinstance(trainer, require("transformers", "huggingface").Trainer):
        raise InputError(f"trainer must be a transformers.Trainer, not a {type(trainer).__name__}.")
    from batchfit.devices import resolve_device
    from batchfit.finder import search
    from batchfit.workloads.huggingface import HuggingFaceWorkload
    from batchfit.workloads.loaders import length_of

    args = trainer.args
    _check_supported(trainer)
    if trainer.train_dataset is None or length_of(trainer.train_dataset) == 0:
        raise InputError("The Trainer's train_dataset is missing or empty.")
    asked = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    settings = Settings(
        memory_limit=memory_limit,
        mode=mode,
        margin=margin,
        target_batch_size=asked if target_batch_size is None else target_batch_size,
        world_size=args.world_size,
        isolation="process",  # a second Trainer in this process would reset the first one's accelerator
        progress=progress,
    )
    result = search(HuggingFaceWorkload.of(trainer), Space.of(settings), resolve_device(args.device))

    args.per_device_train_batch_size = args.per_device_eval_batch_size = trainer._train_batch_size = result.batch_size
    args.gradient_accumulation_steps = result.plan.accumulation_steps
    args.auto_find_batch_size = False  # it would shrink the effective batch without a word
    vars(trainer).pop("_eval_dataloaders", None)
    keeps_predictions = trainer.compute_metrics and not (args.eval_accumulation_steps or args.batch_eval_metrics)
    if keeps_predictions and trainer.eval_dataset is not None and args.device.type != "cpu":
        note = "compute_metrics keeps all predictions on the device, unlike the trials. Set eval_accumulation_steps."
        Progress(progress).say(f"warning: {note}", "yellow")
        result = replace(result, warnings=[*result.warnings, note])
    return result


def _check_supported(trainer: Any) -> None:
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "a model spread over several devices": trainer.is_model_parallel,
        "DataParallel (launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU)": trainer.args.n_gpu > 1,
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise InputError(f"tune supports one device and DDP, not {name}.")

"""The copy of a Trainer that workers get: all that its class has set up, less what belongs to this process."""

import contextlib
import copy
from collections.abc import Iterator

from accelerate.optimizer import AcceleratedOptimizer
from transformers import DefaultFlowCallback, Trainer

from batchfit._compat.transformers import forget_devices, forget_evaluation_loaders, forget_memory_tracker
from batchfit.report import huggingface as prose
from batchfit.runners.pickling.stand_ins import standing_in
from batchfit.runners.pickling.workload_file import can_send

_QUIET_ARGUMENTS = {
    "report_to": [],
    "push_to_hub": False,
    "auto_find_batch_size": False,
    "enable_jit_checkpoint": False,
    "skip_memory_metrics": True,
    "disable_tqdm": True,
}
_MUTED_TRACKERS = ("WandbCallback", "TensorBoardCallback", "MLflowCallback", "CometCallback")  # by ``protection``


@contextlib.contextmanager
def sendable(trainer: Trainer) -> Iterator[tuple[Trainer, list[str]]]:
    """The copy, and warnings of what it lacks. Inside, whatever refers to the original is sent with the copy."""
    duplicate = _pruned(trainer)
    parts = ("args", "accelerator", "callback_handler")
    pairs = [(trainer, duplicate), *((getattr(trainer, name), getattr(duplicate, name)) for name in parts)]
    # Each is judged alone, without the Trainer and the model that it may refer to.
    with standing_in([*((original, None) for original, _ in pairs), (trainer.model, None)]):
        warnings = [*_drop_unsendable_functions(duplicate), *_add_callbacks(duplicate, trainer)]
    with standing_in(pairs):
        yield duplicate, warnings


def _pruned(trainer: Trainer) -> Trainer:
    duplicate = copy.copy(trainer)
    duplicate.args = args = copy.copy(trainer.args)
    vars(args).update(_QUIET_ARGUMENTS)
    forget_devices(args)
    # The worker makes an accelerator of its own from the arguments. The first one has left its count of steps there.
    args.accelerator_config = config = copy.deepcopy(args.accelerator_config)
    config.use_configured_state = False
    (config.gradient_accumulation_kwargs or {}).pop("num_steps", None)
    duplicate.accelerator = object.__new__(type(trainer.accelerator))
    duplicate.gather_function = None
    duplicate.model_wrapped = trainer.model
    duplicate.lr_scheduler = None
    while isinstance(duplicate.optimizer, AcceleratedOptimizer):
        duplicate.optimizer = duplicate.optimizer.optimizer
    duplicate.callback_handler = handler = copy.copy(trainer.callback_handler)
    vars(handler).update(callbacks=[], optimizer=None, lr_scheduler=None, train_dataloader=None, eval_dataloader=None)
    forget_evaluation_loaders(duplicate)
    forget_memory_tracker(duplicate)
    return duplicate


def _drop_unsendable_functions(duplicate: Trainer) -> Iterator[str]:
    for name, replacement in (("compute_metrics", _no_metrics), ("model_init", None)):
        if not can_send(getattr(duplicate, name)):
            setattr(duplicate, name, replacement)
            yield prose.NOT_SENT.format(name=name)


def _add_callbacks(duplicate: Trainer, trainer: Trainer) -> Iterator[str]:
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        name = f"The callback {kind.__name__}"
        if kind.__module__.startswith("transformers.") and kind is not DefaultFlowCallback:
            continue  # trackers, progress bars, early stopping and signal handlers
        trackers = [base for base in kind.__mro__ if base.__module__.startswith("transformers.integrations")]
        if any(base.__name__ not in _MUTED_TRACKERS for base in trackers):
            yield prose.TRACKER_LEFT_OUT.format(name=name)
        elif can_send(callback):
            duplicate.callback_handler.callbacks.append(callback)
        else:
            yield prose.NOT_SENT.format(name=name)


def _no_metrics(*_: object, **__: object) -> dict[str, float]:
    """Predictions are gathered only if there is such a function."""
    return {}

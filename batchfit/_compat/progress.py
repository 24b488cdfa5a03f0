"""Where trainers count their steps, and at which counts they act. Imports neither Lightning nor transformers."""

import math
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple


class Count(NamedTuple):
    owner: object
    attributes: tuple[str, ...]  # that move together
    intervals: tuple[int, ...] = ()  # the trainer evaluates or saves at multiples of these
    end: int | None = None


def is_trainers(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith("training_epoch_loop.py") or frame.f_code.co_name == "_inner_training_loop"


def counts_of(owners: Iterable[Any]) -> dict[str, Count]:
    """``owners`` are the ``self`` of the frames that ``is_trainers`` accepts."""
    for owner in owners:
        return _of_lightning(owner) if hasattr(owner, "batch_progress") else _of_transformers(owner)
    return {}


def _of_lightning(loop: Any) -> dict[str, Count]:
    trainer = loop.trainer
    stages = ("completed", "ready", "started", "processed")
    steps = loop.automatic_optimization.optim_progress.optimizer.step
    if not trainer.lightning_module.automatic_optimization:
        steps = loop.manual_optimization.optim_step_progress
    saves = _whole(*(getattr(callback, "_every_n_train_steps", 0) for callback in trainer.checkpoint_callbacks))
    checks = _whole(trainer.val_check_batch) if trainer.val_check_batch != trainer.num_training_batches else ()
    is_by_epoch = trainer.check_val_every_n_epoch is not None
    return {
        "Lightning's steps": Count(steps.total, stages[:2], saves, _first(_whole(trainer.max_steps))),
        "Lightning's batches": Count(loop.batch_progress.total, stages, () if is_by_epoch else checks),
        "Lightning's batches of the epoch": Count(
            loop.batch_progress.current,
            stages,
            checks if is_by_epoch else (),
            _first(_whole(trainer.num_training_batches)),
        ),
    }


def _of_transformers(trainer: Any) -> dict[str, Count]:
    state = trainer.state
    intervals = _whole(
        state.eval_steps if trainer.args.eval_strategy == "steps" else 0,
        state.save_steps if trainer.args.save_strategy == "steps" else 0,
    )
    return {"the Trainer's steps": Count(state, ("global_step",), intervals, _first(_whole(state.max_steps)))}


def _whole(*numbers: float | None) -> tuple[int, ...]:
    return tuple(int(number) for number in numbers if number and 1 <= number < math.inf)


def _first(numbers: tuple[int, ...]) -> int | None:
    return numbers[0] if numbers else None

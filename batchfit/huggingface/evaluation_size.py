"""Size a Trainer's evaluation on its own."""

from dataclasses import replace

from transformers import Trainer

from batchfit.core.errors import DoesNotFitError
from batchfit.core.settings import MIN_STEPS, Settings
from batchfit.finder import search
from batchfit.report import huggingface as prose
from batchfit.search.space import Space
from batchfit.workloads.huggingface.workload import EvaluationWorkload

# Of the largest that fits after small steps. Real ones leave the allocator's cache in a worse state.
_LOWERED_SHARE = 0.9


class EvaluationDoesNotFitError(DoesNotFitError):
    """Though training does."""


def find_evaluation_size(trainer: Trainer, settings: Settings, device_name: str) -> int:
    """The size in the Trainer's arguments if that fits, else a smaller one. ``settings`` are training's."""
    asked = trainer.args.per_device_eval_batch_size
    per_step = max(1, (settings.target_batch_size or 1) // settings.world_size)
    own = replace(settings, mode="auto", target_batch_size=None, max_size=asked, progress=False)
    space = replace(Space.of(own), stored_size=asked)
    training_size = min(2, per_step)  # one sample is a special case to many models, and so a last resort
    while True:
        try:
            size = search(EvaluationWorkload(trainer, True, training_size, per_step), space, device_name).batch_size
        except DoesNotFitError as error:
            if any(trial.steps >= MIN_STEPS for trial in error.trials):
                raise EvaluationDoesNotFitError(prose.EVALUATION_DOES_NOT_FIT.format(error=error), error.trials) from None
            if training_size == 1:
                raise
            training_size = 1
        else:
            return size if size == asked else max(1, round(size * _LOWERED_SHARE))

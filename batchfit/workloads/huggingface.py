"""Trials through a real ``transformers.Trainer``."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from transformers import Trainer

from batchfit._compat.transformers import RUN_STATE, forget_devices, set_batch_size
from batchfit.core.settings import Settings
from batchfit.data import batches
from batchfit.data.loaders import Loader
from batchfit.data.profile import DataProfile, profile_data
from batchfit.data.source import BatchSource
from batchfit.data.trial_loader import TrialLoader
from batchfit.report import messages
from batchfit.trial.schedule import Schedule
from batchfit.trial.workload import RealRun, StopTrainer, TrialContext, Workload
from batchfit.workloads.optimizers import blank_like

_CONSTRUCTOR_ARGUMENTS = (
    "data_collator",
    "train_dataset",
    "eval_dataset",
    "processing_class",
    "compute_loss_func",
    "optimizer_cls_and_kwargs",
    "preprocess_logits_for_metrics",
)
# The state of a run, as opposed to what a subclass was given.
_RUN_STATE = {"args", "model", "model_wrapped", "model_init", "optimizer", "lr_scheduler", "callback_handler", "state"}
_RUN_STATE |= {"control", "accelerator", "gather_function", "compute_metrics", *RUN_STATE}
_WRITE_NOTHING = {
    "report_to": [],
    "save_strategy": "no",
    "logging_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "push_to_hub": False,
    "load_best_model_at_end": False,
    "auto_find_batch_size": False,
    "enable_jit_checkpoint": False,
    "skip_memory_metrics": True,
    "disable_tqdm": True,
    "max_steps": 1_000_000,
}


@dataclass
class HuggingFaceWorkload(Workload):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    trainer_class: type
    args: transformers.TrainingArguments
    trainer: dict[str, object]  # the attributes of the user's Trainer
    has_metrics: bool

    @classmethod
    def of(cls, trainer: Trainer) -> HuggingFaceWorkload:
        args = copy.copy(trainer.args)
        forget_devices(args)  # the worker sets up its own
        attributes = {name: value for name, value in vars(trainer).items() if name not in _RUN_STATE}
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
        return cls(trainer.model, optimizer, type(trainer), args, attributes, trainer.compute_metrics is not None)

    def user_code(self) -> list[object]:
        return []

    def run_whole(self, run: RealRun) -> None:
        raise NotImplementedError

    def profile(self, settings: Settings, device: torch.device) -> DataProfile:
        with self._trial_trainer(1, 1) as trainer:
            stages = {"train_dataset": _training_loaders, "eval_dataset": _evaluation_loaders}
            return profile_data({name: partial(make, trainer) for name, make in stages.items()}, settings)

    def run(self, trial: TrialContext) -> None:
        size, schedule, scans = trial.request.size, trial.schedule, trial.profile.scans
        with self._trial_trainer(size, trial.request.accumulation_steps) as trainer, contextlib.suppress(StopTrainer):
            trial.notes.assumptions.append(
                messages.HUGGING_FACE_STEP.format(precision=trainer.accelerator.mixed_precision)
            )
            source = BatchSource(_training_loaders(trainer, size)[0], scans["train_dataset"][0], size)

            def training_batches() -> Iterator[object]:
                # The real loader moves a whole step's batches before the first of them runs.
                for (batch,) in schedule.steps([source], trains=True):
                    yield batches.move(batch, trainer.args.device)
                raise StopTrainer

            def evaluate_if_due(*_: object, **__: object) -> None:
                if schedule.evaluation_is_due():
                    for loader, scan in zip(_evaluation_loaders(trainer, size), scans["eval_dataset"], strict=True):
                        _evaluate(trainer, BatchSource(loader, scan, size, must_fill=False), schedule)

            callback = transformers.TrainerCallback()
            callback.on_step_end = evaluate_if_due
            trainer.add_callback(callback)
            length = schedule.most_batches([source])
            trainer.get_train_dataloader = lambda: TrialLoader(training_batches, source.loader, length)
            trainer.train()

    @contextlib.contextmanager
    def _trial_trainer(self, size: int, accumulation_steps: int) -> Iterator[Trainer]:
        with tempfile.TemporaryDirectory(prefix="batchfit-") as folder:
            sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
            vars(self.args).update(
                _WRITE_NOTHING, **sizes, gradient_accumulation_steps=accumulation_steps, output_dir=folder
            )
            self.args.device  # noqa: B018  Setting up the devices resets accelerate, so it must come first.
            # A subclass's constructor may take anything, so the base one runs, and its additions are copied.
            trainer: Trainer = object.__new__(self.trainer_class)
            transformers.Trainer.__init__(
                trainer,
                self.model,
                self.args,
                compute_metrics=(lambda *_, **__: {}) if self.has_metrics else None,
                optimizers=(self.optimizer and blank_like(self.optimizer), None),
                **{name: self.trainer.get(name) for name in _CONSTRUCTOR_ARGUMENTS},
            )
            vars(trainer).update({name: value for name, value in self.trainer.items() if name not in vars(trainer)})
            yield trainer


def _evaluate(trainer: Trainer, source: BatchSource, schedule: Schedule) -> None:
    served = TrialLoader(
        lambda: (batch for (batch,) in schedule.evaluation([source])), source.loader, len(source.worst) + 2
    )
    trainer.get_eval_dataloader = lambda *_: served
    trainer.evaluate(served.dataset)
    del trainer.get_eval_dataloader


@contextlib.contextmanager
def _unprepared(trainer: Trainer, size: int) -> Iterator[None]:
    """Inside, the Trainer makes plain DataLoaders of that size, whose samples can be scanned."""
    set_batch_size(trainer, size)
    trainer.accelerator.prepare = lambda loader: loader
    try:
        yield
    finally:
        del trainer.accelerator.prepare
        set_batch_size(trainer, size)  # drops the evaluation loaders that it has cached


def _training_loaders(trainer: Trainer, size: int) -> list[Loader]:
    with _unprepared(trainer, size):
        return [trainer.get_train_dataloader()]


def _evaluation_loaders(trainer: Trainer, size: int) -> list[Loader]:
    datasets = trainer.eval_dataset
    with _unprepared(trainer, size):
        names = [] if datasets is None else list(datasets) if isinstance(datasets, dict) else [None]
        return [trainer.get_eval_dataloader(name) for name in names]

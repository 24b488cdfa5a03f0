"""Trials through a real ``transformers.Trainer``."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.settings import Settings
from batchfit.workloads import batches
from batchfit.workloads.base import Survey, Workload
from batchfit.workloads.feed import Feed
from batchfit.workloads.optimizers import blank_like
from batchfit.workloads.schedule import Schedule
from batchfit.workloads.served import Finished, Served
from batchfit.workloads.survey import survey_sources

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
_RUN_STATE |= {"control", "accelerator", "gather_function", "compute_metrics", "_memory_tracker", "_eval_dataloaders"}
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
    model: Any
    optimizer: Any
    trainer_class: type
    args: Any
    trainer: dict[str, Any]  # the attributes of the user's Trainer
    has_metrics: bool

    @classmethod
    def of(cls, trainer: Any) -> HuggingFaceWorkload:
        args = copy.copy(trainer.args)
        # The worker sets up its own devices.
        for name in [name for name in vars(args) if name.endswith("_setup_devices")]:
            del vars(args)[name]
        args.distributed_state = None
        attributes = {name: value for name, value in vars(trainer).items() if name not in _RUN_STATE}
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
        return cls(trainer.model, optimizer, type(trainer), args, attributes, trainer.compute_metrics is not None)

    def survey(self, settings: Settings, device: torch.device) -> Survey:
        with self._trial_trainer(1, 1) as trainer:
            stages = {"train_dataset": _training_loaders, "eval_dataset": _evaluation_loaders}
            return survey_sources({name: partial(make, trainer) for name, make in stages.items()}, settings)

    def run(self, job: Job, survey: Survey, meter: Meter) -> None:
        meter.watch_model(self.model, training=True)
        with self._trial_trainer(job.size, job.accumulation_steps) as trainer, contextlib.suppress(Finished):
            meter.assume(
                f"step, collator and optimizer: the Trainer's; precision: {trainer.accelerator.mixed_precision}"
            )
            feed = Feed(_training_loaders(trainer, job.size)[0], survey.scans["train_dataset"][0], job.size, meter)
            schedule = Schedule([feed], job, meter)
            latest: list[Any] = []

            def training_batches() -> Iterator[Any]:
                for (batch,) in schedule:
                    # The real loader moves a whole step's batches before the first of them runs.
                    latest.append(batches.move(batch, trainer.args.device))
                    yield latest[-1]
                raise Finished

            def end_step(*_: Any, **__: Any) -> None:
                meter.end_step(latest)
                latest.clear()
                if schedule.validates_after(len(meter.steps)):
                    found = zip(_evaluation_loaders(trainer, job.size), survey.scans["eval_dataset"], strict=True)
                    _evaluate(trainer, [Feed(loader, scan, job.size, meter, False) for loader, scan in found], meter)

            _instrument(trainer, meter, end_step)
            trainer.get_train_dataloader = lambda: Served(training_batches, feed.loader, schedule.most_batches)
            trainer.train()

    @contextlib.contextmanager
    def _trial_trainer(self, size: int, accumulation_steps: int) -> Iterator[Any]:
        with tempfile.TemporaryDirectory(prefix="batchfit-") as folder:
            sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
            vars(self.args).update(
                _WRITE_NOTHING, **sizes, gradient_accumulation_steps=accumulation_steps, output_dir=folder
            )
            self.args.device  # noqa: B018  Setting up the devices resets accelerate, so it must come first.
            # A subclass's constructor may take anything, so the base one runs, and its additions are copied.
            trainer: Any = object.__new__(self.trainer_class)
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


def _instrument(trainer: Any, meter: Meter, end_step: Any) -> None:
    training_step, backward = trainer.training_step, trainer.accelerator.backward

    def measured(phase: str, function: Any, *arguments: Any, **named: Any) -> Any:
        meter.begin(phase)
        return function(*arguments, **named)

    trainer.training_step = partial(measured, "forward", training_step)
    trainer.accelerator.backward = partial(measured, "backward", backward)
    callback = transformers.TrainerCallback()
    scaled = trainer.accelerator.scaler is not None
    callback.on_train_begin = lambda *_, **__: meter.watch_optimizers([trainer.optimizer], scaled)
    callback.on_pre_optimizer_step = lambda *_, **__: meter.begin("optimizer")
    callback.on_step_end = end_step
    trainer.add_callback(callback)


def _evaluate(trainer: Any, feeds: list[Feed], meter: Meter) -> None:
    for feed in feeds:
        meter.begin("validation")
        served = Served(feed.evaluation_batches, feed.loader, feed.evaluation_length)
        trainer.get_eval_dataloader = lambda *_, served=served: served
        trainer.evaluate(feed.loader.dataset)
        del trainer.get_eval_dataloader


@contextlib.contextmanager
def _unprepared(trainer: Any, size: int) -> Iterator[None]:
    """Inside, the Trainer makes plain DataLoaders of that size, whose samples can be scanned."""
    trainer._train_batch_size = trainer.args.per_device_train_batch_size = trainer.args.per_device_eval_batch_size = (
        size
    )
    trainer.accelerator.prepare = lambda loader: loader
    try:
        yield
    finally:
        del trainer.accelerator.prepare
        vars(trainer).pop("_eval_dataloaders", None)


def _training_loaders(trainer: Any, size: int) -> list[Any]:
    with _unprepared(trainer, size):
        return [trainer.get_train_dataloader()]


def _evaluation_loaders(trainer: Any, size: int) -> list[Any]:
    datasets = trainer.eval_dataset
    with _unprepared(trainer, size):
        names = [] if datasets is None else list(datasets) if isinstance(datasets, dict) else [None]
        return [trainer.get_eval_dataloader(name) for name in names]

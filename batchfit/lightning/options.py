"""Lightning's arguments, translated for the core's search."""

from __future__ import annotations

import importlib
import warnings
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

from batchfit.core.errors import InputError
from batchfit.core.records import Limit
from batchfit.core.settings import MODES, Paths, Settings, positive_int
from batchfit.data import loaders
from batchfit.devices.backends import resolve_device
from batchfit.finder.workload import search_workload
from batchfit.lightning.doubling import DoublingSpace, doubled_past
from batchfit.report import messages
from batchfit.report.result import Result
from batchfit.report.text import not_validated
from batchfit.search.space import Space
from batchfit.workloads.lightning.data import LoaderTree, current_size, has_size, set_size
from batchfit.workloads.lightning.trainer_options import TrainerOptions, callbacks_of, check_strategy
from batchfit.workloads.lightning.workload import TrainerWorkload

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer


def package_of(trainer: Trainer) -> str:
    if package := loaders.lightning_instance(trainer, "Trainer"):
        return package
    raise InputError(f"trainer must be a Lightning Trainer, not a {type(trainer).__name__}.")


def skips_search(trainer: Trainer) -> bool:
    if skips := vars(trainer)["fast_dev_run"]:
        warnings.warn("Skipping batch size scaler since `fast_dev_run` is enabled.", stacklevel=3)
    return bool(skips)


@dataclass(frozen=True)
class TunerOptions:
    mode: str
    steps_per_trial: int
    init_val: int
    max_trials: int
    batch_arg_name: str
    margin: float
    max_val: int
    target_batch_size: int | None
    memory_limit: int | str | None
    include_frozen: bool
    allow_writes: Paths | None
    objective: str

    def __post_init__(self) -> None:
        # The exception types are Lightning's.
        if not isinstance(self.mode, str) or self.mode.lower() not in MODES:
            raise InputError(f"`mode` should be either of {MODES}")
        if not 0.0 <= self.margin < 1.0:
            raise AssertionError(f"`margin` should be between 0 and 1. Found margin={self.margin}")
        for name in ("steps_per_trial", "init_val", "max_val"):
            positive_int(getattr(self, name), name)
        if isinstance(self.max_trials, bool) or not isinstance(self.max_trials, Integral) or self.max_trials < 0:
            raise InputError(f"max_trials must be a whole number of at least 0, not {self.max_trials!r}.")
        self._settings()

    def check(
        self,
        trainer: Trainer,
        module: LightningModule,
        datamodule: LightningDataModule | None,
        passed: dict[str, object],
        stage: str,
    ) -> None:
        """Fail before any process starts."""
        check_strategy(trainer)
        package = package_of(trainer)
        name = self.batch_arg_name
        main = passed.get("train_dataloaders", passed.get("dataloaders"))
        if main is not None:
            given = LoaderTree.of(main, package, training=False).loaders
            if not any(map(loaders.is_resizable, given)):
                raise InputError(
                    "The size of the loader passed to the Trainer cannot be changed: it is no DataLoader, or has a "
                    f"custom batch_sampler or batch_size=None. Build it in a *_dataloader hook, from self.{name}."
                )
        elif not has_size(module, datamodule, name):
            misconfigured = importlib.import_module(f"{package}.utilities.exceptions").MisconfigurationException
            raise misconfigured(f"Field {name} not found in `model`, `datamodule`, nor their `hparams` attributes.")
        if hasattr(module, name) and name in module.hparams:
            warnings.warn(
                f"Field `model.{name}` and `model.hparams.{name}` are mutually exclusive! Both will be set.",
                stacklevel=2,
            )

        limit = f"limit_{ {'fit': 'train', 'validate': 'val'}.get(stage, stage) }_batches"
        for option in (limit, *(("max_epochs", "max_steps") if stage == "fit" else ())):
            if getattr(trainer, option) == 0:
                raise InputError(f"With {option}=0 Lightning skips the loop, so no batch size can be tried.")
        if self.target_batch_size and stage == "fit" and _scheduled_accumulation(trainer):
            raise InputError("target_batch_size sets the accumulation, and so does GradientAccumulationScheduler.")

    def search(
        self,
        trainer: Trainer,
        module: LightningModule,
        datamodule: LightningDataModule | None,
        passed: dict[str, object],
        stage: str,
        running: bool,
        stored_size: int | None = None,
    ) -> Result:
        """Find the size, and set it and the accumulation. ``running`` says that the Trainer is inside ``stage``."""
        accumulation = max(trainer.accumulate_grad_batches, _scheduled_accumulation(trainer)) if stage == "fit" else 1
        settings = replace(
            self._settings(),
            world_size=trainer.world_size if running else trainer.num_devices * trainer.num_nodes,
            accumulation_steps=accumulation,
            target_batch_size=self.target_batch_size if stage == "fit" else None,
            progress=trainer.progress_bar_callback is not None,
        )
        space = replace(Space.of(settings), first=self.init_val, stored_size=stored_size)
        if settings.mode != "auto":
            space = replace(space, max_fits=self._trial_count)
        if settings.mode != "auto" and settings.target_batch_size is None and settings.world_size == 1:
            space = DoublingSpace.like(space, current_size(module, datamodule, self.batch_arg_name))
        if settings.mode == "binsearch":
            space = replace(space, recommend_at_most=partial(_lightning_margin, self))
        options = TrainerOptions.of(trainer, package_of(trainer))
        workload = TrainerWorkload(
            module,
            datamodule,
            passed,
            options if running else replace(options, epoch=0),
            stage,
            self.batch_arg_name,
            self.include_frozen,
            datamodule_is_set_up=running,
            optimizers=trainer.optimizers,
        )
        result = search_workload(workload, space, resolve_device(trainer.strategy.root_device))

        set_size(module, datamodule, self.batch_arg_name, result.batch_size)
        if settings.target_batch_size is not None:
            steps = result.plan.accumulation_steps
            if module.automatic_optimization:
                trainer.accumulate_grad_batches = steps
            elif steps > 1:
                note = messages.MANUAL_ACCUMULATION.format(steps=steps)
                result = replace(result, warnings=[*result.warnings, note])
                warnings.warn(note, stacklevel=2)
        if not settings.progress and trainer.is_global_zero:
            first = [not_validated(result.unseen)] if result.unseen else []
            for warning in [*first, *(warning for warning in result.warnings if warning not in result.unseen)]:
                warnings.warn(f"batchfit: {warning}", stacklevel=2)
        return result

    @property
    def _trial_count(self) -> int:
        """With none, Lightning returns ``init_val`` untried. Here it is tried."""
        return max(1, self.max_trials)

    def _settings(self) -> Settings:
        mode = self.mode.lower()
        return Settings(
            memory_limit=self.memory_limit,
            mode=mode,
            allow_writes=self.allow_writes,
            objective=self.objective,
            # Lightning's modes have their own margin, in samples. Their answer stands if half as much memory is free.
            margin=self.margin if mode == "auto" else self.margin / 2,
            target_batch_size=self.target_batch_size,
            max_size=self.max_val,
            steps=self.steps_per_trial,
            # Lightning's binsearch counts only the trials that fit.
            max_trials=self._trial_count if mode == "auto" else None,
        )


def _lightning_margin(options: TunerOptions, largest: int, space: Space) -> int:
    """What Lightning's binsearch returns when ``largest`` is the largest size that fits."""
    if largest == space.ceiling and space.ceiling_reason is Limit.TARGET:
        return largest
    if largest == space.ceiling and space.ceiling_reason is Limit.DATASET:
        # It doubles past the end of the data before it takes the margin off.
        largest = min(doubled_past(largest, space.first), options.max_val)
    return max(1, int(largest * (1 - options.margin)))


def _scheduled_accumulation(trainer: Trainer) -> int:
    schedulers = callbacks_of(trainer, "GradientAccumulationScheduler")
    return max((max(scheduler.scheduling.values()) for scheduler in schedulers), default=0)

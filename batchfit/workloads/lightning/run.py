"""Serve a trial's batches to a Trainer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from batchfit._compat.lightning import call_after_each_batch, data_source
from batchfit.data.loaders import length_of
from batchfit.data.source import BatchSource
from batchfit.data.trial_loader import TrialLoader
from batchfit.memory.longer_run import SANITY_BATCHES
from batchfit.report import messages
from batchfit.trial.workload import StopTrainer, TrialContext
from batchfit.workloads.lightning import growth
from batchfit.workloads.lightning.data import LoaderTree
from batchfit.workloads.lightning.session import run_trainer
from batchfit.workloads.lightning.trainer_options import TrainerOptions

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


@dataclass
class TrainerRun:
    options: TrainerOptions
    module: LightningModule
    trial: TrialContext
    # Given the trial's Trainer and a stage: the stage's loaders and a source for each, or None if it has none.
    sources_for: Callable[[Trainer, str], tuple[LoaderTree, list[BatchSource]] | None]
    include_frozen: bool

    def run(self, stage: str, data: dict[str, object]) -> None:
        self._stage = stage
        self._schedule = self.trial.schedule
        hooks: dict[str, Callable[..., None]] = {"setup": self._setup}
        if stage == "fit":
            hooks |= {"on_train_batch_start": self._release_frozen, "on_train_batch_end": self._evaluate_if_due}
        else:
            hooks[f"on_{'validation' if stage == 'validate' else stage}_end"] = _stop
        options = self._fit_options() if stage == "fit" else {}
        run_trainer(self.options, self.module, stage, data, self.trial.device, hooks, **options)

    def _fit_options(self) -> dict[str, int]:
        request = self.trial.request
        given = self.options.arguments
        max_epochs = given.get("max_epochs")
        max_steps = given.get("max_steps", -1)
        sanity_steps = self.options.timetable.get("num_sanity_val_steps", SANITY_BATCHES)
        # A first epoch of one step lets the hooks of the second, where layers are often unfrozen, take effect.
        self._schedule.lead = int(
            self.include_frozen and (max_epochs in (None, -1) or max_epochs > self.options.epoch + 1)
        )
        return {
            "accumulate_grad_batches": request.accumulation_steps if self.module.automatic_optimization else 1,
            # What lasts, such as the optimizer's state, is cut from the blocks that the sanity check leaves cached.
            "num_sanity_val_steps": sanity_steps if self._schedule.is_replayed else 0,
            "max_steps": max_steps if max_steps < 0 else max(max_steps, 1000 * request.steps),
        }

    def _setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        self.trial.notes.assumptions.append(messages.LIGHTNING_STEP.format(precision=trainer.precision))
        growth.start_averaging_now(trainer)
        # There Lightning frees the gradients to evaluate. After any other step they outlive the next forward pass.
        call_after_each_batch(trainer, self._schedule.leave_training_if_due)
        for name in ("fit", "val") if self._stage == "fit" else (self._stage,):
            data_source(trainer, name).dataloader = partial(self._trial_loaders, trainer, name)

    def _trial_loaders(self, trainer: Trainer, stage: str) -> object:
        del data_source(trainer, stage).dataloader  # ``sources_for`` asks for the user's own loaders
        found = self.sources_for(trainer, stage)
        served: object = []
        if found:
            served = self._training(*found) if stage == "fit" else self._evaluation(trainer, *found)
        data_source(trainer, stage).dataloader = lambda: served
        return served

    def _training(self, tree: LoaderTree, sources: list[BatchSource]) -> TrialLoader:
        schedule = self._schedule
        steps = schedule.steps(sources, trains=True)
        notes = self.trial.notes
        longest = max(length_of(source.loader) or 0 for source in sources)
        notes.real_steps = self.options.real_steps(
            longest // self.trial.world_size, self.trial.request.accumulation_steps
        )
        interval = self.options.timetable.get("val_check_interval", 1.0)
        notes.evaluates_mid_epoch = not (isinstance(interval, float) and interval == 1)

        def epoch() -> Iterator[object]:
            if schedule.steps_served < schedule.lead:
                yield from map(tree.shaped, itertools.islice(steps, self.trial.request.accumulation_steps))
                return
            yield from map(tree.shaped, steps)
            raise StopTrainer

        return TrialLoader(epoch, sources[0].loader, schedule.most_batches(sources))

    def _evaluation(self, trainer: Trainer, tree: LoaderTree, sources: list[BatchSource]) -> object:
        schedule = self._schedule

        def batches(together: Sequence[BatchSource]) -> Iterator[list[object]]:
            if any(source.must_fill for source in together):
                return schedule.steps(together, trains=False)
            if trainer.sanity_checking:
                return schedule.sanity_check(together)
            return schedule.evaluation(together, brief=0 < schedule.steps_served <= schedule.lead)

        length = schedule.most_batches(sources)
        if not tree.is_sequential:
            return TrialLoader(lambda: map(tree.shaped, batches(sources)), sources[0].loader, length)

        def alone(source: BatchSource) -> Iterator[object]:
            return (batch for (batch,) in batches([source]))

        served = (TrialLoader(partial(alone, source), source.loader, length) for source in sources)
        return tree.replaced(lambda _: next(served))

    def _release_frozen(self, trainer: Trainer, module: LightningModule, batch: object, index: int) -> None:
        if index == 0 and self.include_frozen and (count := growth.release_frozen(trainer, module)):
            self.trial.notes.warnings.append(messages.FROZEN_AS_TRAINED.format(count=count))

    def _evaluate_if_due(self, trainer: Trainer, module: object, outputs: object, batch: object, index: int) -> None:
        # Lightning evaluates when this divides the count of the epoch's batches.
        trainer.val_check_batch = index + (1 if self._schedule.evaluation_is_due() else 2)


def _stop(*_: object) -> None:
    raise StopTrainer

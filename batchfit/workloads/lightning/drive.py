"""Serve a trial's batches to a Trainer, and tell the meter what the Trainer does with them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.workloads.feed import Feed
from batchfit.workloads.lightning import growth
from batchfit.workloads.lightning.data import Nest
from batchfit.workloads.lightning.recipe import Recipe
from batchfit.workloads.lightning.session import loop_of, run_trainer
from batchfit.workloads.schedule import Schedule
from batchfit.workloads.served import Finished, Served

# Given the trial's Trainer and a stage: the stage's loaders and a feed for each, or None if it has none.
FeedsFor = Callable[[Any, str], "tuple[Nest, list[Feed]] | None"]
_HOOK_PREFIXES = {"val": "validation", "validate": "validation", "test": "test", "predict": "predict"}


@dataclass
class Drive:
    recipe: Recipe
    module: Any
    job: Job
    meter: Meter
    feeds_for: FeedsFor
    include_frozen: bool

    def run(self, stage: str, data: dict[str, Any]) -> None:
        self._stage = stage
        self._lead = self._batches_run = self._backward_passes = 0
        hooks: dict[str, Callable[..., None]] = {"setup": self._setup}
        options: dict[str, Any] = {}
        if stage == "fit":
            options = self._fit_options()
            hooks = {
                **hooks,
                "on_train_batch_start": self._start_training_batch,
                "on_before_backward": self._start_backward,
                "on_before_optimizer_step": lambda *_: self.meter.begin("optimizer"),
                "on_train_batch_end": self._end_training_batch,
                "on_validation_batch_start": lambda *_, **__: self.meter.begin("validation"),
            }
        else:
            prefix = _HOOK_PREFIXES[stage]
            hooks |= {
                f"on_{prefix}_batch_start": lambda *_, **__: self.meter.begin("validation"),
                f"on_{prefix}_batch_end": lambda trainer, module, outputs, batch, *_, **__: self.meter.end_step(batch),
                f"on_{prefix}_end": self._finish,
            }
        run_trainer(self.recipe, self.module, stage, data, self.meter.device.torch_device, hooks, **options)
        if stage == "fit" and self.meter.steps and not self._backward_passes:
            raise RuntimeError("Lightning skipped the backward pass of every step: training_step returned no loss.")

    def _fit_options(self) -> dict[str, Any]:
        max_epochs, max_steps = self.recipe.options.get("max_epochs"), self.recipe.options.get("max_steps", -1)
        # A first epoch of one step lets the hooks of the second, where layers are often unfrozen, take effect.
        self._lead = int(self.include_frozen and (max_epochs in (None, -1) or max_epochs > self.recipe.epoch + 1))
        return {
            "accumulate_grad_batches": self.job.accumulation_steps if self.module.automatic_optimization else 1,
            "max_steps": max_steps if max_steps < 0 else max(max_steps, 1000 * self.job.steps),
        }

    def _setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.meter.assume(
            f"step, optimizer and callbacks: the module's own, in a Trainer; precision: {trainer.precision}"
        )
        self.meter.watch_model(module, training=self._stage == "fit")
        growth.start_averaging_now(trainer)
        for name in ("fit", "val") if self._stage == "fit" else (self._stage,):
            source = loop_of(trainer, name)._data_source
            source.dataloader = self._replacement(trainer, name, source)

    def _replacement(self, trainer: Any, stage: str, source: Any) -> Callable[[], Any]:
        def dataloader() -> Any:
            del source.dataloader  # ``feeds_for`` asks the source for the user's own loaders
            found = self.feeds_for(trainer, stage)
            served = (
                [] if found is None else self._training(*found) if stage == "fit" else self._evaluation(stage, *found)
            )
            source.dataloader = lambda: served
            return served

        return dataloader

    def _training(self, nest: Nest, feeds: list[Feed]) -> Served:
        self._schedule = Schedule(feeds, self.job, self.meter, self._lead)
        steps = iter(self._schedule)

        def epoch() -> Iterator[Any]:
            if len(self.meter.steps) < self._lead:
                yield from map(nest.shaped, itertools.islice(steps, self.job.accumulation_steps))
                return
            yield from map(nest.shaped, steps)
            raise Finished

        return Served(epoch, feeds[0].loader, self._schedule.most_batches)

    def _evaluation(self, stage: str, nest: Nest, feeds: list[Feed]) -> Any:
        def batches(group: Sequence[Feed]) -> Iterator[list[Any]]:
            if any(feed.must_fill for feed in group):
                return iter(Schedule(group, self.job, self.meter))
            is_brief = stage == "val" and len(self.meter.steps) <= self._lead
            count = 1 if is_brief else max(feed.evaluation_length for feed in group)
            return map(list, zip(*(feed.evaluation_batches(count) for feed in group), strict=False))

        length = Schedule(feeds, self.job, self.meter).most_batches
        if not nest.is_sequential:
            return Served(lambda: map(nest.shaped, batches(feeds)), feeds[0].loader, length)

        def alone(feed: Feed) -> Iterator[Any]:
            return (batch for (batch,) in batches([feed]))

        served = (Served(partial(alone, feed), feed.loader, length) for feed in feeds)
        return nest.replaced(lambda _: next(served))

    def _start_training_batch(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if index == 0:
            if self.include_frozen and (released := growth.release_frozen(trainer, module)):
                self.meter.warn(
                    "Frozen parameters were sized as trained, because an optimizer holds them or a fine-tuning "
                    f"callback will release them ({released:,} values). If they stay frozen, pass include_frozen=False."
                )
            self.meter.watch_model(module, training=True)  # configure_model and unfreezing have changed it
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self.meter.watch_optimizers(trainer.optimizers, scaled=scaler is not None)
        self.meter.begin("forward")

    def _start_backward(self, *_: Any) -> None:
        self._backward_passes += 1
        self.meter.begin("backward")

    def _end_training_batch(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._batches_run += 1
        validate = False
        if self._batches_run % self.job.accumulation_steps == 0:
            self.meter.end_step(batch)
            validate = self._schedule.validates_after(len(self.meter.steps))
        # Lightning validates when this divides the count of the epoch's batches.
        trainer.val_check_batch = index + (1 if validate else 2)

    def _finish(self, *_: Any) -> None:
        raise Finished

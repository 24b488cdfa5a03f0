"""The plain PyTorch training loop."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from batchfit.errors import InputError
from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.workloads import batches
from batchfit.workloads.feed import Feed
from batchfit.workloads.optimizers import blank_like
from batchfit.workloads.schedule import Schedule
from batchfit.workloads.steps import InferredStep, own_loss

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}


@dataclass
class PlainLoop:
    """``zero_grad``, forward, backward, ``step``, keeping nothing but the batch and the loss between steps."""

    model: nn.Module
    step: Callable[[nn.Module, Any], Any] | None
    optimizer: Any
    precision: str
    meter: Meter
    ddp_options: dict[str, Any]

    def __post_init__(self) -> None:
        self.device = self.meter.device.torch_device
        bits, _, kind = self.precision.partition("-")
        self.autocast_dtype = _DTYPES[bits] if kind == "mixed" else None
        self.weight_dtype = _DTYPES.get(bits) if kind == "true" else None
        self.meter.assume(f"precision: {self.precision}")

    def train(self, job: Job, feed: Feed, validation_feeds: Callable[[], Sequence[Feed]]) -> None:
        meter = self.meter
        model = self._distributed(self._placed(training=True).train())
        optimizer = self._optimizer()
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.autocast_dtype is torch.float16)
        step = self.step or InferredStep(meter, training=True)
        meter.watch_optimizers([optimizer], scaled=scaler.is_enabled())

        schedule = Schedule([feed], job, meter)
        for index, (batch,) in enumerate(schedule):
            if index % job.accumulation_steps == 0:
                optimizer.zero_grad()
                meter.note_early_zero_grad()
            is_last = (index + 1) % job.accumulation_steps == 0
            meter.begin("forward")
            batch = batches.move(batch, self.device, self.weight_dtype)
            with (
                model.no_sync()
                if not is_last and isinstance(model, DistributedDataParallel)
                else contextlib.nullcontext()
            ):
                with self._autocast():
                    loss = _checked_loss(step(model, batch))
                meter.begin("backward")
                scaler.scale(loss).backward()
            if is_last:
                meter.begin("optimizer")
                if isinstance(optimizer, torch.optim.LBFGS):
                    optimizer.step(lambda: self._closure(step, model, batch, optimizer))  # noqa: B023
                else:
                    scaler.step(optimizer)
                    scaler.update()
                meter.end_step(batch)
                if schedule.validates_after(len(meter.steps)):
                    # The last step's batch and gradients are still alive, as they are in a real loop.
                    model.eval()
                    self._pass_over(validation_feeds(), step)
                    model.train()

    def evaluate(self, job: Job, feeds: Sequence[Feed]) -> None:
        model = self._placed(training=False).eval()
        step = self.step or InferredStep(self.meter, training=False)
        for (batch,) in Schedule(feeds[:1], job, self.meter):
            self._evaluate(step, model, batch)
            self.meter.end_step(batch)
        self._pass_over(feeds[1:], step)

    def _pass_over(self, feeds: Sequence[Feed], step: Callable[[nn.Module, Any], Any]) -> None:
        for feed in feeds:
            for batch in feed.evaluation_batches():
                self._evaluate(step, self.model, batch)

    def _evaluate(self, step: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> None:
        self.meter.begin("validation")
        with torch.no_grad(), self._autocast():
            output = step(model, batches.move(batch, self.device, self.weight_dtype))
        self.meter.device.finish_step()
        del output  # kept until here so that a lazy backend really computes it

    def _closure(
        self, step: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any, optimizer: Optimizer
    ) -> Any:
        optimizer.zero_grad()
        with self._autocast():
            loss = _checked_loss(step(model, batch))
        loss.backward()
        return loss

    def _placed(self, training: bool) -> nn.Module:
        if self.weight_dtype:
            self.model.to(self.weight_dtype)
        self.meter.watch_model(self.model, training)
        if is_sharded(self.model) or hasattr(self.model, "hf_device_map"):
            return self.model  # whatever sharded it has placed it
        holder = self.optimizer if isinstance(self.optimizer, Optimizer) else None
        before = list(self.model.parameters())
        self.model.to(self.device)
        # Moving to XLA makes new Parameter objects.
        moved = dict(zip(before, self.model.parameters(), strict=False))
        for group in holder.param_groups if holder else ():
            group["params"] = [moved.get(parameter, parameter) for parameter in group["params"]]
        return self.model

    def _distributed(self, model: nn.Module) -> nn.Module:
        if self.meter.world_size == 1 or isinstance(model, DistributedDataParallel):
            return model
        if is_sharded(model):
            self.meter.assume(f"ranks: {self.meter.world_size}, sharded by the model function (FSDP2)")
            return model
        self.meter.assume(f"ranks: {self.meter.world_size}, in DistributedDataParallel")
        return DistributedDataParallel(model, **self.ddp_options)

    def _optimizer(self) -> Optimizer:
        if isinstance(self.optimizer, Optimizer):
            optimizer = blank_like(self.optimizer)
        elif self.optimizer is not None:
            optimizer = self.optimizer(self.model.parameters())
            if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups")):
                raise InputError(f"The optimizer function must return an optimizer, not a {type(optimizer).__name__}.")
        else:
            if not any(parameter.requires_grad for parameter in self.model.parameters()):
                raise InputError('model has no trainable parameters. To size it for inference, pass task="eval".')
            optimizer = torch.optim.AdamW(self.model.parameters())
        self.meter.assume(f"optimizer: {type(optimizer).__name__}{'' if self.optimizer else ' (the default)'}")
        return optimizer

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)


def _checked_loss(returned: Any) -> torch.Tensor:
    loss = returned.mean() if isinstance(returned, torch.Tensor) and returned.ndim else own_loss(returned)
    if loss is None or not loss.requires_grad:
        found = type(returned).__name__ if loss is None else "a tensor with no gradient"
        raise TypeError(f"step must return a loss that depends on the model's trainable parameters, not {found}.")
    return loss


def is_sharded(model: nn.Module) -> bool:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return any(isinstance(module, sharded) for module in model.modules())

"""The plain PyTorch training loop."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from batchfit.core.errors import InputError
from batchfit.data import batches
from batchfit.data.source import BatchSource
from batchfit.report import messages
from batchfit.trial.workload import TrialContext
from batchfit.workloads.inferred_step import InferredStep, own_loss
from batchfit.workloads.optimizers import blank_like

StepFunction = Callable[[nn.Module, Any], object]
OptimizerSource = Optimizer | Callable[[Iterator[nn.Parameter]], Optimizer] | None
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}


@dataclass
class PlainLoop:
    """``zero_grad``, forward, backward, ``step``, keeping nothing but the batch and the loss between steps."""

    model: nn.Module
    step_function: StepFunction | None
    optimizer: OptimizerSource
    precision: str
    ddp_options: dict[str, Any]
    trial: TrialContext

    def __post_init__(self) -> None:
        self.device, self._assume = self.trial.device, self.trial.notes.assumptions.append
        bits, _, kind = self.precision.partition("-")
        self.autocast_dtype = _DTYPES[bits] if kind == "mixed" else None
        self.weight_dtype = _DTYPES.get(bits) if kind == "true" else None
        self._assume(messages.PRECISION.format(precision=self.precision))

    def train(self, source: BatchSource, evaluation_sources: Callable[[], Sequence[BatchSource]]) -> None:
        schedule, accumulation_steps = self.trial.schedule, self.trial.request.accumulation_steps
        self.trial.notes.lean_loop = True
        model = self._distributed(self._placed().train())
        optimizer = self._optimizer()
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.autocast_dtype is torch.float16)
        step = self.step_function or InferredStep(self.trial.notes, training=True)

        for index, (batch,) in enumerate(schedule.steps([source], trains=True)):
            if index % accumulation_steps == 0:
                optimizer.zero_grad()
            is_last = (index + 1) % accumulation_steps == 0
            batch = batches.move(batch, self.device, self.weight_dtype)
            skips_sync = not is_last and isinstance(model, DistributedDataParallel)
            with model.no_sync() if skips_sync else contextlib.nullcontext():  # type: ignore[operator]
                with self._autocast():
                    loss = _checked_loss(step(model, batch))
                scaler.scale(loss).backward()
            if is_last and isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(partial(self._closure, step, model, batch, optimizer))
            elif is_last:
                scaler.step(optimizer)
                scaler.update()
            if schedule.evaluation_is_due():
                # The last step's batch and gradients are still alive, as they are in a real loop.
                model.eval()
                for other in evaluation_sources():
                    self._evaluate(step, schedule.evaluation([other]))
                model.train()

    def evaluate(self, sources: Sequence[BatchSource]) -> None:
        self._placed().eval()
        step, schedule = self.step_function or InferredStep(self.trial.notes, training=False), self.trial.schedule
        self._evaluate(step, schedule.steps(sources[:1], trains=False))
        for other in sources[1:]:
            self._evaluate(step, schedule.evaluation([other]))

    def _evaluate(self, step: StepFunction, served: Iterator[list[object]]) -> None:
        output: list[object] = []  # alive until the next batch is asked for, so that a lazy backend really computes it
        for (batch,) in served:
            output.clear()
            with torch.no_grad(), self._autocast():
                output.append(step(self.model, batches.move(batch, self.device, self.weight_dtype)))

    def _closure(self, step: StepFunction, model: nn.Module, batch: object, optimizer: Optimizer) -> torch.Tensor:
        optimizer.zero_grad()
        with self._autocast():
            loss = _checked_loss(step(model, batch))
        loss.backward()
        return loss

    def _placed(self) -> nn.Module:
        if self.weight_dtype:
            self.model.to(self.weight_dtype)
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
        if self.trial.world_size == 1 or isinstance(model, DistributedDataParallel):
            return model
        if is_sharded(model):
            self._assume(messages.SHARDED.format(ranks=self.trial.world_size))
            return model
        self._assume(messages.REPLICATED.format(ranks=self.trial.world_size))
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
        self._assume(
            (messages.OPTIMIZER if self.optimizer else messages.DEFAULT_OPTIMIZER).format(name=type(optimizer).__name__)
        )
        return optimizer

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)


def _checked_loss(returned: object) -> torch.Tensor:
    loss = returned.mean() if isinstance(returned, torch.Tensor) and returned.ndim else own_loss(returned)
    if loss is None or not loss.requires_grad:
        found = type(returned).__name__ if loss is None else "a tensor with no gradient"
        raise TypeError(f"step must return a loss that depends on the model's trainable parameters, not {found}.")
    return loss


def is_sharded(model: nn.Module) -> bool:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return any(isinstance(module, sharded) for module in model.modules())

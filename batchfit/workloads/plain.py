"""The plain PyTorch training loop."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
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
from batchfit.recording.recording import Notes
from batchfit.report import messages
from batchfit.workloads.inferred_step import InferredStep, own_loss
from batchfit.workloads.kept_outputs import KeptOutputs
from batchfit.workloads.optimizers import blank_like

StepFunction = Callable[[nn.Module, Any], object]
OptimizerSource = Optimizer | Callable[[Iterator[nn.Parameter]], Optimizer] | None
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}


@dataclass(frozen=True)
class Evaluation:
    """Among the training batches: a pass over these comes here."""

    batches: Iterable[object]


@dataclass
class PlainLoop:
    """The loop that people write, or with ``is_lean`` the most frugal one.

    The ordinary loop keeps the last step's batch, output and loss until the next step has made its own, and calls
    ``zero_grad`` after the forward pass. The lean one calls it first, and keeps no output.
    """

    model: nn.Module
    step_function: StepFunction | None
    optimizer: OptimizerSource
    precision: str
    ddp_options: dict[str, Any]
    is_lean: bool
    device: torch.device
    world_size: int
    notes: Notes

    def __post_init__(self) -> None:
        self._assume = self.notes.assumptions.append
        bits, _, kind = self.precision.partition("-")
        self.autocast_dtype = _DTYPES[bits] if kind == "mixed" else None
        self.weight_dtype = _DTYPES.get(bits) if kind == "true" else None
        self._assume(messages.PRECISION.format(precision=self.precision))

    def train(self, served: Iterable[object], accumulation_steps: int) -> None:
        self.notes.lean_loop = self.is_lean
        self._assume(messages.LEAN_LOOP if self.is_lean else messages.ORDINARY_LOOP)
        model = self._distributed(self._placed().train())
        with (outputs := self._outputs(model)).watching():
            self._train(model, outputs, served, accumulation_steps)

    def _train(self, model: nn.Module, outputs: KeptOutputs, served: Iterable[object], accumulation_steps: int) -> None:
        optimizer = self._optimizer()
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.autocast_dtype is torch.float16)
        step = self.step_function or InferredStep(self.notes, training=True)
        index = 0
        batch = None

        for item in served:
            if isinstance(item, Evaluation):
                # The last step's batch, output and gradients are still alive, as they are in a real loop.
                model.eval()
                self._evaluate(step, outputs, item.batches)
                model.train()
                continue
            is_first = index % accumulation_steps == 0
            is_last = (index + 1) % accumulation_steps == 0
            index = index + 1
            if self.is_lean:
                batch = None
                if is_first:
                    optimizer.zero_grad()
            batch = batches.move(item, self.device, self.weight_dtype)
            skips_sync = not is_last and isinstance(model, DistributedDataParallel)
            with model.no_sync() if skips_sync else contextlib.nullcontext():  # type: ignore[operator]
                with self._autocast():
                    loss = _checked_loss(outputs.run(step, model, batch))
                if is_first and not self.is_lean:
                    optimizer.zero_grad()
                scaler.scale(loss).backward()
            self.notes.kept_output_bytes = max(self.notes.kept_output_bytes, outputs.bytes_kept())
            if is_last and isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(partial(self._closure, step, model, batch, optimizer))
            elif is_last:
                scaler.step(optimizer)
                scaler.update()

    def evaluate(self, passes: Iterable[Iterable[object]]) -> None:
        self._placed().eval()
        step = self.step_function or InferredStep(self.notes, training=False)
        with (outputs := self._outputs(self.model)).watching():
            for served in passes:
                self._evaluate(step, outputs, served)

    def _evaluate(self, step: StepFunction, outputs: KeptOutputs, served: Iterable[object]) -> None:
        # What the step returns lives until the next batch is asked for, so that a lazy backend really computes it.
        alive: dict[str, object] = {}
        with outputs.in_own_variables():
            for item in served:
                if self.is_lean:
                    alive.clear()
                alive["batch"] = batches.move(item, self.device, self.weight_dtype)
                with torch.no_grad(), self._autocast():
                    alive["returned"] = outputs.run(step, self.model, alive["batch"])

    def _outputs(self, model: nn.Module) -> KeptOutputs:
        return KeptOutputs(None if self.is_lean else model, upcasts=self.autocast_dtype is not None)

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
        if self.world_size == 1 or isinstance(model, DistributedDataParallel):
            return model
        if is_sharded(model):
            self._assume(messages.SHARDED.format(ranks=torch.distributed.get_world_size()))
            return model
        self._assume(messages.REPLICATED.format(ranks=self.world_size))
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

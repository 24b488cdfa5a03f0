"""Watch one trial from inside: its peaks phase by phase, and whether it has run long enough."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from batchfit.devices.base import Device
from batchfit.job import Job
from batchfit.records import MemoryUse
from batchfit.replay.recording import Event, StepKind
from batchfit.workloads import batches
from batchfit.workloads.optimizers import held_parameters, keep_gradients_finite

# Activations are freed as gradients appear, so backward is not one line in the size, but each slice of it is.
_BACKWARD_SLICES = 8
MOST_EXTRA_STEPS = 10
_STEPS_THAT_PROVE_A_TREND = 5


@dataclass(frozen=True)
class Step:
    """The state at the end of a step."""

    tensor_bytes: int | None
    peak_bytes: int | None
    retries: int
    compilations: int


class Meter:
    def __init__(
        self,
        device: Device,
        job: Job,
        heartbeat: Callable[[], None],
        world_size: int = 1,
        any_rank: Callable[[bool], bool] = bool,
    ) -> None:
        self.device, self.job, self.world_size = device, job, world_size
        self._heartbeat, self._any_rank = heartbeat, any_rank
        self.steps: list[Step] = []
        self.samples = self.compilations = 0
        # What a less frugal loop than the plain one would hold as well.
        self.output_bytes = self.freed_gradients_bytes = 0
        self.peak_bytes: int | None = None
        self.budget_bytes: int | None = None
        self.cap_bytes: int | None = None
        self.phase_bytes: dict[str, int] = {}
        self.step_starts: dict[int, StepKind] = {}
        self.events: list[Event] | None = None
        self.assumptions: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.advice = ""
        self.has_batch_norm = self.needs_two_samples = False
        self._phase = "setup"
        self._weights_bytes = self._gradients_bytes = 0
        self._optimizer_bytes: int | None = None
        self._optimizers: list[Any] = []
        self._hooks: list[Any] = []
        self._model: nn.Module | None = None
        self._scaled = self._had_lazy_parameters = self._step_has_run = False
        self._finite_hooks: dict[int, Any] = {}

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def advise(self, text: str) -> None:
        """What to add to the error, should this trial fail."""
        self.advice = text

    def start_step(self, kind: StepKind) -> None:
        self.step_starts[self.device.recorded_events()] = kind
        self._step_has_run = False

    def note_output(self, output_bytes: int) -> None:
        if self._phase == "forward":
            self.output_bytes = max(self.output_bytes, output_bytes)

    def note_early_zero_grad(self) -> None:
        self.freed_gradients_bytes = self._gradients_bytes

    def apply_cap(self) -> None:
        """Libraries and other processes take memory as the trial goes, so the budget is read again after a step."""
        self.budget_bytes = self.device.budget_bytes()
        if self.budget_bytes is not None:
            self.cap_bytes = int(self.budget_bytes * (1 - self.job.margin))
            if not self.steps and (self.device.baseline_bytes or 0) > self.cap_bytes:
                # Under a limit that is already passed, even the interpreter cannot be relied on.
                raise torch.OutOfMemoryError("The process is over the limit before it has built the model.")
            self.device.cap(self.cap_bytes)

    def watch_model(self, model: nn.Module, training: bool) -> None:
        """Call before the model moves, so that its size is known even if the move fails."""
        parameters = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
        self._had_lazy_parameters = any(map(nn.parameter.is_lazy, model.parameters()))
        self._weights_bytes = _bytes(parameters) + _bytes(b for b in model.buffers() if not nn.parameter.is_lazy(b))
        if training:
            self._gradients_bytes = _bytes(parameter for parameter in parameters if parameter.requires_grad)
            norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
            self.has_batch_norm = bool(norms)
            self.needs_two_samples = any(isinstance(norm, (nn.BatchNorm1d, nn.LazyBatchNorm1d)) for norm in norms)
        self._model = model

    def watch_optimizers(self, optimizers: list[Any], scaled: bool) -> None:
        self._optimizers, self._scaled = optimizers, scaled
        self._unhook()

    def begin(self, phase: str) -> None:
        self._switch(phase)
        if phase == "forward":
            if self._step_has_run:
                self.step_starts.setdefault(self.device.recorded_events(), "micro-batch")
            self._step_has_run = True
        if phase == "backward" and not self._hooks and self._model is not None:
            self._hook_gradients(self._model)  # only now do lazy modules have their parameters
        if phase == "backward" and self._scaled:
            # Which parameters train can change from one backward pass to the next.
            new = [p for p in held_parameters(self._optimizers) if p.requires_grad and id(p) not in self._finite_hooks]
            self._finite_hooks.update(zip(map(id, new), keep_gradients_finite(new), strict=True))
        if phase in ("forward", "validation") and (level := self.device.take_peak().tensor_bytes) is not None:
            self.phase_bytes["resident"] = max(self.phase_bytes.get("resident", 0), level)
        self._heartbeat()

    def end_step(self, batch: Any) -> None:
        self.device.finish_step()
        self._switch("loading")
        level = self.device.tensor_bytes()
        if level is not None:
            level -= _bytes(t for t in batches.tensors(batch) if t.device.type == self.device.torch_device.type)
        self.steps.append(Step(level, self.peak_bytes, self.device.retry_count(), self.compilations))
        self._measure_optimizers()
        if len(self.steps) == 1:
            self.apply_cap()
        self._heartbeat()

    def wants_step(self, planned: int) -> bool:
        """True for the planned steps, and then for as long as the last one leaves a doubt."""
        done = len(self.steps)
        doubt = done >= planned and (self.trend("compilations") > 0 or (self.job.validation and self._unsettled()))
        wanted = self._any_rank(done < planned or (doubt and done < planned + MOST_EXTRA_STEPS))
        if not wanted:
            self.events = self.device.stop_recording()
        return wanted

    def trend(self, figure: str, noise: float = 0) -> int:
        """For how many steps in a row, up to the last, the figure has risen."""
        values = [getattr(step, figure) for step in self.steps]
        rises = (a is not None and b is not None and b - a > noise for a, b in itertools.pairwise(values))
        return len(list(itertools.takewhile(bool, reversed(list(rises)))))

    def growth_bytes(self) -> int | None:
        """How much more memory is alive after every step, if it keeps growing."""
        run = self.trend("tensor_bytes", self.device.growth_noise_bytes)
        if run < _STEPS_THAT_PROVE_A_TREND:
            return None
        levels = [step.tensor_bytes or 0 for step in self.steps[-run - 1 :]]
        return int(statistics.median(b - a for a, b in itertools.pairwise(levels)))

    def retries_constantly(self) -> bool:
        return self.trend("retries") >= _STEPS_THAT_PROVE_A_TREND

    def finish(self) -> MemoryUse:
        """Close the last phase and let go of the model."""
        self._unhook()
        self._switch("done")
        if self._optimizer_bytes is None and self._gradients_bytes:
            self._optimizer_bytes = _expected_state_bytes(self._optimizers, self._gradients_bytes)
        self._model, self._optimizers = None, []
        runtime = self.device.baseline_bytes
        activations = None
        if self.steps and self.phase_bytes:
            fixed = self._weights_bytes + (self._optimizer_bytes or 0) + self._gradients_bytes + (runtime or 0)
            activations = max(0, max(self.phase_bytes.values()) - fixed)
        return MemoryUse(self._weights_bytes, self._gradients_bytes, self._optimizer_bytes, activations, runtime)

    def _unsettled(self) -> bool:
        suspicions: tuple[int, ...] = (self.trend("tensor_bytes", self.device.growth_noise_bytes),)
        if not self.device.recorded_events():  # otherwise replays judge the retries, with no further steps
            suspicions += (self.trend("retries"),)
        if any(0 < run < _STEPS_THAT_PROVE_A_TREND for run in suspicions):
            return True
        return not self.growth_bytes() and self.trend("peak_bytes", 0.005 * (self.budget_bytes or 0)) > 0

    def _switch(self, phase: str, *_: Any) -> None:
        peak = self.device.take_peak()
        if peak.reserved_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, peak.reserved_bytes)
        if peak.tensor_bytes is not None:
            self.phase_bytes[self._phase] = max(self.phase_bytes.get(self._phase, 0), peak.tensor_bytes)
        self._phase = phase

    def _unhook(self) -> None:
        for hook in (*self._hooks, *self._finite_hooks.values()):
            hook.remove()
        self._hooks, self._finite_hooks = [], {}

    def _hook_gradients(self, model: nn.Module) -> None:
        if self._had_lazy_parameters:
            self.watch_model(model, training=True)
        trained = [
            p for p in dict.fromkeys([*model.parameters(), *held_parameters(self._optimizers)]) if p.requires_grad
        ]
        total, passed, slices = _bytes(trained), 0, 0
        for index, parameter in enumerate(reversed(trained)):
            passed += _bytes([parameter])
            if index == 0 or passed * _BACKWARD_SLICES > total * slices:
                slices = passed * _BACKWARD_SLICES // max(total, 1) + 1
                self._hooks.append(
                    parameter.register_post_accumulate_grad_hook(partial(self._switch, f"backward {index}"))
                )

    def _measure_optimizers(self) -> None:
        if self._optimizers and len(self.steps) <= 3:
            states = [list(getattr(optimizer, "state", {}).values()) for optimizer in self._optimizers]
            self._optimizer_bytes = _bytes(batches.tensors(states))


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    local = (tensor._local_tensor if isinstance(tensor, distributed) else tensor for tensor in tensors)
    return sum(tensor.numel() * tensor.element_size() for tensor in local)


def _expected_state_bytes(optimizers: list[Any], gradients_bytes: int) -> int | None:
    """For a trial that ended before the first step: Adam's state is twice the gradients; others are unknown."""
    is_adam = all(isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)) for optimizer in optimizers)
    return 2 * gradients_bytes if optimizers and is_adam else None

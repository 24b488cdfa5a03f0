"""Read the memory in use as one step goes from module to module, for the result's picture.

It only reads counters. It resets no peak, and holds no tensor or module.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Concatenate, ParamSpec

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from batchfit.core.records import Moment, Phase, StepMemory
from batchfit.devices.base import Device
from batchfit.trial.model_parts import parts_of
from batchfit.trial.model_sizes import ModelSizes, gradient_bytes

_MOST_READINGS = 1000  # at modules, in one pass: a recurrent cell is called for every position
_MOST_READINGS_IN_ALL = 20_000  # so that the picture never slows a trial by much
_MOST_MOMENTS = 160  # that are stored
_MOST_PASSES = 3  # that are stored whole; of more, the fullest and the last
_NOISE = 1.001  # two passes this close are the same pass

Arguments = ParamSpec("Arguments")


@dataclass
class _Pass:
    """Forward passes, the backward pass that follows them, and any optimizer's step after that."""

    moments: list[Moment] = field(default_factory=list)
    activations: Counter[int] = field(default_factory=Counter)  # by the id of the part's module
    has_backward: bool = False

    def peak_bytes(self) -> int:
        return max((moment.used_bytes for moment in self.moments), default=0)


def _harmless(
    hook: Callable[Concatenate["StepWatch", Arguments], None],
) -> Callable[Concatenate["StepWatch", Arguments], None]:
    """A picture is never worth a trial: a model that cannot be read gets none, and its page says so."""

    @wraps(hook)
    def guarded(watch: "StepWatch", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        try:
            hook(watch, *arguments, **named)
        except MemoryError:
            raise
        except Exception:
            watch.give_up()

    return guarded


class StepWatch:
    """Watches from ``start`` to ``finish``, and keeps the fullest of the steps that it has watched."""

    def __init__(self, device: Device, sizes: ModelSizes) -> None:
        self.fullest: StepMemory | None = None
        self._device = device
        self._sizes = sizes
        self._offset_bytes: int | None = None  # read at the first call of a module, before any step has left waste
        self._readings = 0
        self._is_on = self._in_backward = self._is_past_loss = False
        self._awaited: list[weakref.ref[torch.Tensor]] = []  # parameters with no gradient yet
        self._hooks: list[RemovableHandle] = []
        self.stop()

    def start(self) -> None:
        self.stop()
        self._is_on = self._readings < _MOST_READINGS_IN_ALL

    def stop(self) -> None:
        """Forgets the step in hand."""
        self._end_backward()
        self._is_on = False
        self._passes = [_Pass()]
        self._left_out = 0
        self._names: dict[int, str] | None = None  # of the parts, by their modules' ids
        self._gradients_bytes = 0
        self._since_peak = 0  # where, among the moments of the pass, the recorder's latest peak ended
        self._outermost: int | None = None
        self._growing: int | None = None  # the part that is charged with what the next reading finds

    def give_up(self) -> None:
        """For the rest of the trial. An earlier step's record stays."""
        self._readings = _MOST_READINGS_IN_ALL
        self.stop()

    @_harmless
    def finish(self) -> None:
        """At the end of a step."""
        if self._passes[-1].moments:
            self._read(Phase.LOADING)
        if max(one.peak_bytes() for one in self._passes) > (self.fullest.peak_bytes if self.fullest else 0):
            self.fullest = self._step_memory()
        self.stop()

    @_harmless
    def before_module(self, module: nn.Module) -> None:
        if self._offset_bytes is None:
            self._offset_bytes = self._device.bytes_beside_tensors()
        if not self._is_on:
            return
        if self._names is None and self._sizes.models:
            self._names = {id(part.module): part.name for part in parts_of(self._sizes.models.values())}
        if id(module) not in (self._names or ()):
            return
        if self._passes[-1].has_backward:
            self._next_pass()
        if not (moments := self._passes[-1].moments):
            self._gradients_bytes = gradient_bytes(self._sizes.trained_parameters())
        self._outermost = self._outermost or id(module)
        if len(moments) < _MOST_READINGS:
            self._read(Phase.FORWARD, id(module))
        else:
            self._growing = None

    @_harmless
    def after_module(self, module: nn.Module) -> None:
        if id(module) == self._outermost:
            self._outermost = None
            if len(self._passes[-1].moments) < _MOST_READINGS:
                self._read(Phase.FORWARD)

    @_harmless
    def before_backward(self) -> None:
        if not self._is_on:
            return
        self._end_backward()
        if self._passes[-1].has_backward and len(self._passes[-1].moments) >= _MOST_READINGS:
            self._next_pass()
        self._passes[-1].has_backward = True
        self._outermost = None
        self._growing = None
        trained = self._sizes.trained_parameters()
        self._gradients_bytes = gradient_bytes(trained)
        self._read(Phase.BACKWARD)
        if not self._is_on:
            return
        self._in_backward = True
        self._awaited = [weakref.ref(one) for one in trained if _lacks_gradient(one)]
        parts = parts_of(self._sizes.models.values())
        for part in parts[:: len(parts) // _MOST_MOMENTS + 1]:  # each hook goes through all the parameters
            # A part's first parameter is about the last to get its gradient.
            first = next((t for t in part.tensors() if t.requires_grad and not nn.parameter.is_lazy(t)), None)
            if first is not None and first.is_leaf:
                self._hooks.append(first.register_post_accumulate_grad_hook(partial(self._on_gradient, part.name)))

    @_harmless
    def after_backward(self) -> None:
        if self._in_backward:
            self._end_backward()
            self._gradients_bytes = gradient_bytes(self._sizes.trained_parameters())
            self._read(Phase.LOADING)

    @_harmless
    def on_optimizer(self, begins: bool) -> None:
        if self._is_on and self._passes[-1].moments and not self._in_backward:
            self._read(Phase.OPTIMIZER if begins else Phase.LOADING)

    def on_peak(self, used_bytes: int) -> None:
        """The recorder's peak since its last one. It is put between the two fullest readings of that time."""
        moments = self._passes[-1].moments
        start = max(0, self._since_peak - 1)
        self._since_peak = len(moments)
        rivals = moments if self._device.peaks_include_freed else moments[start:]
        if not rivals or used_bytes <= max(moment.used_bytes for moment in rivals):
            return
        gaps = range(start, len(moments) - 1)
        at = max(gaps, key=lambda n: moments[n].used_bytes + moments[n + 1].used_bytes, default=start)
        moments.insert(at + 1, replace(moments[at], used_bytes=used_bytes))
        self._since_peak += 1

    @_harmless
    def _on_gradient(self, name: str, _: torch.Tensor) -> None:
        awaited = [parameter for reference in self._awaited if (parameter := reference()) is not None]
        self._gradients_bytes += gradient_bytes(awaited)
        self._awaited = [weakref.ref(parameter) for parameter in awaited if _lacks_gradient(parameter)]
        if self._is_past_loss:
            moments = self._passes[-1].moments
            moments[-1] = replace(moments[-1], module=name)
        self._is_past_loss = True
        self._read(Phase.BACKWARD)

    def _read(self, phase: Phase, part: int | None = None) -> None:
        self._readings += 1
        if (in_use := self._device.tensor_bytes()) is None or self._readings > _MOST_READINGS_IN_ALL:
            self.give_up()
            return
        used = in_use + (self._offset_bytes or 0)
        current = self._passes[-1]
        if self._growing and current.moments:
            current.activations[self._growing] += used - current.moments[-1].used_bytes
        self._growing = part
        name = self._names[part] if part and self._names else ""
        current.moments.append(Moment(str(phase), name, used, self._gradients_bytes))

    def _next_pass(self) -> None:
        if self._left_out or len(self._passes) == _MOST_PASSES:
            self._left_out += len(self._passes) - 1
            self._passes = [max(self._passes, key=_Pass.peak_bytes)]
        self._passes.append(_Pass())
        self._since_peak = 0

    def _end_backward(self) -> None:
        self._in_backward = self._is_past_loss = False
        self._awaited = []
        while self._hooks:
            self._hooks.pop().remove()

    def _step_memory(self) -> StepMemory:
        first = self._passes[0]
        last = self._passes[-1]
        if self._left_out and first.peak_bytes() <= _NOISE * last.peak_bytes():
            self._passes = [last]
            self._left_out = self._left_out + 1
        activations: dict[int, int] = {}
        for one in self._passes:
            activations |= {part: max(count, activations.get(part, 0)) for part, count in one.activations.items()}
        trains = any(one.has_backward for one in self._passes)
        modules = self._sizes.measure_parts(activations, trains)
        whole = self._sizes.measure(trains, has_stepped=True)
        moments = _thinned([moment for one in self._passes for moment in one.moments])
        return StepMemory(moments, modules, whole.weights_bytes, whole.optimizer_bytes or 0, self._left_out)


def _lacks_gradient(parameter: torch.Tensor) -> bool:
    return parameter.is_leaf and parameter.grad is None


def _thinned(moments: list[Moment]) -> list[Moment]:
    """The fullest of every few, and the first of each phase."""
    stride = math.ceil(len(moments) / _MOST_MOMENTS)
    groups = (range(start, min(start + stride, len(moments))) for start in range(0, len(moments), stride))
    kept = {max(group, key=lambda n: moments[n].used_bytes) for group in groups} | {0, len(moments) - 1}
    changes = [n for n in range(1, len(moments)) if moments[n].phase != moments[n - 1].phase]
    return [moments[n] for n in sorted(kept.union(changes[:_MOST_MOMENTS]))]

"""Keep a model's output as ``outputs = model(inputs)`` does, also where a step function hides it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from batchfit._compat.dynamo import IN_PLACE_ATTRIBUTE
from batchfit.data import batches
from batchfit.trial.failures import classify
from batchfit.trial.wrapping import traceless

_WORTH_UPCASTING = 1 << 18  # bytes; a smaller output changes no size, so the step gets it as it is
_MOST_CALLS = 4  # in a step; more come from a loop, whose variable holds only the latest


class KeptOutputs:
    """With ``upcasts``, the model's output becomes float32, as under Accelerate's and Fabric's mixed precision."""

    def __init__(self, model: nn.Module | None, upcasts: bool) -> None:
        self._model = model
        self._upcasts = upcasts
        self._parts = {id(part) for part in model.modules() if _has_parameters(part)} if model is not None else set()
        self._kept: dict[int, object] = {}  # by the call's number in its step
        self._running: nn.Module | None = None
        self._calls = 0
        self._has_upcast = False

    def bytes_kept(self) -> int:
        return batches.bytes_of(batches.tensors(list(self._kept.values())))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the whole loop: hooks that came and went would make compiled code compile again."""
        with contextlib.ExitStack() as hooks:
            if (model := self._model) is not None:
                hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(traceless(self._before)))
                hooks.enter_context(nn.modules.module.register_module_forward_hook(traceless(self._after)))
                if compiled := vars(model).get(IN_PLACE_ATTRIBUTE):  # its hooks are compiled away with it
                    vars(model)[IN_PLACE_ATTRIBUTE] = lambda *a, **named: self._keep(model, compiled(*a, **named))
                    hooks.callback(vars(model).__setitem__, IN_PLACE_ATTRIBUTE, compiled)
            yield

    @contextlib.contextmanager
    def in_own_variables(self) -> Iterator[None]:
        """As in a function that evaluates: training's outputs stay, and its own go when it returns."""
        earlier = self._kept
        self._kept = {}
        try:
            yield
        finally:
            self._kept = earlier

    def run(self, step: Callable[[nn.Module, object], object], model: nn.Module, batch: object) -> object:
        self._running = None
        self._calls = 0
        try:
            return step(model, batch)
        except Exception as error:
            if not self._has_upcast or not classify(error).is_fatal:
                raise
        # A step that cannot take float32 runs under no such wrapper.
        self._upcasts = self._has_upcast = False
        return self.run(step, model, batch)

    def _before(self, module: nn.Module, _: object) -> None:
        if self._running is None and id(module) in self._parts:
            self._running = module

    def _after(self, module: nn.Module, _: object, output: object) -> object:
        if module is not self._running:
            return None
        self._running = None
        return self._keep(module, output)

    def _keep(self, module: nn.Module, output: object) -> object:
        is_whole = module is self._model or module is getattr(self._model, "module", None)  # DDP's, in evaluation
        if self._upcasts and is_whole and batches.bytes_of(batches.tensors(output)) >= _WORTH_UPCASTING:
            output = _in_float32(output)
            self._has_upcast = True
        self._calls += 1
        self._kept[min(self._calls, _MOST_CALLS)] = output
        return output


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _in_float32(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    is_container = isinstance(value, (Mapping, list)) or type(value) is tuple or hasattr(value, "_fields")
    return batches.map_children(_in_float32, value) if is_container else value

"""Where the net hears from a program. Each hook stays for the life of the process, so each is as light as can be."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from batchfit._compat import cuda_pools, dynamo, training
from batchfit.trial.loss_graph import roots_of

_is_compiling = torch.compiler.is_dynamo_compiling


class Listener(Protocol):
    """None of its methods raises."""

    has_run_out: bool

    def before_model(self, module: nn.Module) -> None: ...
    def before_batch(self) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def go_on(self) -> None: ...
    def before_capture(self) -> None: ...
    def before_fraction(self, fraction: float) -> None: ...
    def before_history(self) -> None: ...
    def reserve_bytes(self, index: int) -> int: ...


def install(listener: Listener, models: "ModelCalls") -> None:
    def after_step(optimizer: Optimizer, *_: object) -> None:
        if not _is_compiling():
            listener.after_step(optimizer)

    def before_batch(*_: object) -> None:
        if not models.are_seen:
            listener.before_batch()

    register_optimizer_step_post_hook(after_step)
    _call_before(training.LoaderIterator, "__next__", before_batch)
    _call_before(torch, "compile", lambda *_: models.end())
    if not torch.backends.cuda.is_built():
        return
    _call_before(torch.cuda.CUDAGraph, "capture_begin", lambda *_: listener.before_capture())
    _call_before(*cuda_pools.FRACTION_SETTER, lambda fraction, *_: listener.before_fraction(fraction))
    for owner, name in cuda_pools.HISTORY_SWITCHES:
        _call_before(owner, name, lambda *_: listener.before_history())
    _hide_reserve(listener)


def call_before_backward(action: Callable[[object], None]) -> None:
    """It gets the losses."""
    _call_before(torch.autograd, "backward", lambda losses=None, *_: action(losses))


def call_before_each_node(losses: object, action: Callable[[], None]) -> None:
    """Of one backward pass. Parameters' own nodes outlive it, so they get no hook."""
    pending = roots_of(losses)
    seen = set(pending)
    while pending:
        node = pending.pop()
        node.register_prehook(lambda _: action())
        for operand, _ in node.next_functions:
            if operand is not None and operand.next_functions and operand not in seen:
                seen.add(operand)
                pending.append(operand)


class ModelCalls:
    """Tells of each outermost call of a module. PyTorch's global hooks would slow every module by microseconds."""

    def __init__(self, listener: Listener) -> None:
        self.are_seen = False
        self._has_ended = dynamo.is_in_use()
        self._original = original = nn.Module.__call__
        is_inside = False

        @functools.wraps(original)
        def call(module: nn.Module, /, *arguments: object, **named: object) -> object:
            nonlocal is_inside
            if is_inside or _is_compiling():
                return original(module, *arguments, **named)
            is_inside = True
            try:
                listener.before_model(module)
                output = original(module, *arguments, **named)
            finally:
                is_inside = False
            if listener.has_run_out:
                listener.go_on()
            return output

        self._wrapper = call
        self.watch(True)

    def watch(self, is_wanted: bool) -> None:
        is_wanted = is_wanted and not self._has_ended
        if is_wanted != self.are_seen:
            old, new = (self._original, self._wrapper) if is_wanted else (self._wrapper, self._original)
            if nn.Module.__call__ is old:  # else someone has wrapped it since
                nn.Module.__call__ = new
                self.are_seen = is_wanted

    def end(self) -> None:
        """Once anything is to be compiled, since Dynamo would take the wrapper for the program's code."""
        self.watch(False)
        self._has_ended = True


def _call_before(owner: object, name: str, before: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **named: object) -> object:
        if not _is_compiling():
            before(*arguments)
        return original(*arguments, **named)

    setattr(owner, name, wrapper)


def _hide_reserve(listener: Listener) -> None:
    """``memory_reserved`` would count it, and programs work out their free memory from that."""
    original = getattr(*cuda_pools.STATISTICS)

    def statistics(index: int) -> dict[str, Any]:
        figures: dict[str, Any] = original(index)
        reserved = figures["reserved_bytes"]["all"]
        for name in ("current", "peak"):
            reserved[name] = max(0, reserved[name] - listener.reserve_bytes(index))
        return figures

    setattr(*cuda_pools.STATISTICS, statistics)

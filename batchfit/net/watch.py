"""The net in one process of a real run."""

import atexit
import functools
import inspect
import math
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch
from torch import nn
from torch.optim import Optimizer

from batchfit._compat import cuda, cuda_pools, training
from batchfit.core import host
from batchfit.net import hooks, reserve
from batchfit.net.account import Account
from batchfit.net.device_net import DeviceNet
from batchfit.net.history import History
from batchfit.net.order import NetOrder
from batchfit.net.running_out import RunningOut
from batchfit.report import net as prose
from batchfit.report.places import users_place
from batchfit.report.text import first_line

Arguments = ParamSpec("Arguments")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCHES_AHEAD = 2  # that a framework may take before its first step
_SECONDS_BETWEEN_LOOKS = 0.04  # with cold caches, a look takes about 100 µs
_BEGAN_AT = time.monotonic() - time.process_time()

_nets: list["Net"] = []


def spread_net(order: NetOrder) -> None:
    """A process has one net. A second order replaces the first, unless the reserve is in place."""
    if _nets:
        _nets[0].follow(order)
    else:
        _nets.append(Net(order))


def is_in_place() -> bool:
    return any(net.is_up for net in _nets)


def _contained(method: Callable[Concatenate["Net", Arguments], None]) -> Callable[Concatenate["Net", Arguments], None]:
    """A fault in the net must not end a run that would have lived."""

    @functools.wraps(method)
    def guarded(net: "Net", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        try:
            method(net, *arguments, **named)
        except Exception as error:
            net.give_up(first_line(f"{type(error).__name__}: {error}"))

    return guarded


class Net:
    """Hears of each outermost call of a model, each batch and each optimizer's step.

    At the first of those on a GPU it sets the reserve up, and at later ones it looks whether that was used. Looks are
    some milliseconds apart, so a quicker step does not have one of its own.
    """

    def __init__(self, order: NetOrder) -> None:
        self.has_run_out = False  # the allocator has refused a request, and the run has not gone on since
        self._account = Account(order)
        self._running_out = RunningOut()
        self._history = History(_BEGAN_AT)
        self._devices: list[DeviceNet] = []
        self._wanted_bytes = order.reserve_bytes  # until the reserve has been set up, or given up
        self._thread: int | None = None  # that runs the steps
        self._look_at = 0.0
        self._looked_at_step = 0
        self._is_forked_helper = False
        self._hears_backward = False
        self._counted: int | None = None  # the optimizer whose steps are the run's
        self._steps = self._passes = self._batches = 0
        self._model_calls = hooks.ModelCalls(self)
        hooks.install(self, self._model_calls)
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @property
    def is_up(self) -> bool:
        return bool(self._devices)

    def follow(self, order: NetOrder) -> None:
        if not self.is_up:
            self._account = Account(order)
            self._wanted_bytes = order.reserve_bytes
            self._look_at = 0.0

    def reserve_bytes(self, index: int) -> int:
        return sum(device.reserve.bytes for device in self._devices if device.index == index)

    def before_model(self, module: nn.Module) -> None:
        if training.has_parts(module):  # a loss or a transform begins no pass
            if time.monotonic() >= self._look_at:
                self._at_model(module)
            self._passes += 1

    def before_batch(self) -> None:
        """Where calls of models are not watched."""
        if time.monotonic() >= self._look_at and self._batches >= _BATCHES_AHEAD:
            self._tick(may_begin=threading.current_thread() is threading.main_thread())
        self._batches += 1

    def after_step(self, optimizer: Optimizer) -> None:
        if self._counted is None:
            self._counted = id(optimizer)
            self._look_soon()
        if time.monotonic() >= self._look_at:
            self._running_out.see(optimizer)
            self._tick(may_begin=True)
        self._steps += id(optimizer) == self._counted

    @_contained
    def go_on(self) -> None:
        self.has_run_out = False
        self._account.withdraw_running_out()

    @_contained
    def before_capture(self) -> None:
        self._go_without("the program uses CUDA graphs")
        self._look_at = math.inf  # nothing may touch the device during a capture

    @_contained
    def before_fraction(self, fraction: float) -> None:
        if fraction < 1 and self._devices:
            self._go_without(prose.FRACTION)

    @_contained
    def before_history(self) -> None:
        self._history.on_switch()

    def give_up(self, reason: str) -> None:
        self._look_at = math.inf
        try:
            self._go_without(reason)
        except Exception:  # a ruined context, of which the program will hear by itself
            self._devices = []

    @property
    def _step(self) -> int:
        """The one in hand, from 1. Without an optimizer, each pass is one."""
        return self._steps + 1 if self._counted or self._running_out.trains else max(1, self._passes, self._batches)

    @_contained
    def _at_model(self, module: nn.Module) -> None:
        self._running_out.see(module)
        # In its first pass cuDNN picks plans by the memory that it can get, and must not count on the reserve.
        picks_plans = self._wanted_bytes and not self._passes and _has_convolutions(module)
        self._tick(may_begin=not picks_plans)

    @_contained
    def _before_backward(self, losses: object) -> None:
        """The last pass's output has only now been let go, and with it the segment that it pinned."""
        is_own_pass = self._thread == threading.get_ident() and not cuda_pools.is_in_backward()
        if is_own_pass and any(device.flushes_ahead for device in self._devices):
            torch.cuda.empty_cache()
            if any(device.flushes_within_steps for device in self._devices):
                hooks.call_before_each_node(losses, self._before_node)

    @_contained
    def _before_node(self) -> None:
        for device in self._devices:
            device.flush_within_step()

    @_contained
    def _tick(self, may_begin: bool) -> None:
        if not torch.cuda.is_initialized() or cuda_pools.is_in_backward():
            return
        if self._thread is None and may_begin:
            self._begin()
        if self._thread != threading.get_ident():
            return
        if self.has_run_out:
            self.go_on()
        if self._wanted_bytes and may_begin:
            self._set_up()
        self._look()

    def _begin(self) -> None:
        self._thread = threading.get_ident()
        if torch.cuda.get_allocator_backend() == "native":
            cuda_pools.observe_refusals(self._on_refusal)
        if multiprocessing.parent_process():  # a forked one ends without ``atexit``
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def _set_up(self) -> None:
        with_contexts = [index for index in range(torch.cuda.device_count()) if cuda.has_context(index)]
        if reason := next(filter(None, map(reserve.obstacle, with_contexts)), ""):
            return self._go_without(reason)
        if not (used := [index for index in with_contexts if torch.cuda.memory_allocated(index)]):
            return
        if self._wanted_bytes > host.room_bytes():
            return self._go_without(prose.NO_ROOM)
        for index in used:
            self._devices.append(DeviceNet(index, self._wanted_bytes // len(used), self._history))
        self._wanted_bytes = 0
        self._history.start()

    def _look(self) -> None:
        now = time.monotonic()
        step = self._step
        is_watchful = self._history.is_on or self._wanted_bytes
        for device in self._devices:
            if overflow := device.look(step, now):
                self._account.add(overflow, step, users_place(inspect.currentframe()), step > self._looked_at_step + 1)
            self._history.review(device.index, now)
            is_watchful = is_watchful or not device.is_quiet
            if device.flushes_ahead and not self._hears_backward:  # only then, as each hook slows every step
                self._hears_backward = True
                hooks.call_before_backward(self._before_backward)
        self._account.note_step(step)
        self._looked_at_step = step
        self._look_at = now if is_watchful else now + _SECONDS_BETWEEN_LOOKS
        # Where the history costs too much, so does that. The optimizer's steps and the batches then do.
        self._model_calls.watch(bool(is_watchful) or self._counted is None)

    def _look_soon(self) -> None:
        if self._look_at < math.inf:
            self._look_at = 0.0

    def _go_without(self, reason: str) -> None:
        if self._wanted_bytes or self._devices:
            self._account.say_without(reason)
        self._wanted_bytes = 0
        self._history.stop()
        while self._devices:
            self._devices.pop().close()

    @_contained
    def _on_refusal(self, index: int, count: int) -> None:
        """cuDNN, or the program, may catch the error. So this holds only until the run goes on."""
        self.has_run_out = True
        self._model_calls.watch(True)
        self._look_soon()
        self._account.add_running_out(self._running_out.measure(index, count, self._thread), self._step)

    def _after_fork(self) -> None:
        """A fork made before CUDA has started may be a rank. Later ones only help, as a loader's workers do."""
        if self._thread is not None or cuda.forked_after_init():
            self._is_forked_helper = True
            self._look_at = math.inf

    @_contained
    def _finish(self) -> None:
        if self._is_forked_helper:
            return
        cuda_pools.keep_forever(self._devices)  # CUDA may be gone before Python frees them
        if not self.has_run_out and (uncaught := self._running_out.uncaught()):
            self._account.add_running_out(uncaught, self._step)
        try:
            for device in self._devices:
                if not self.has_run_out and (overflow := device.look(self._step, math.inf)):
                    self._account.add(overflow, self._step - bool(self._steps), "", is_rough=True)
        finally:
            self._account.close(self._step - bool(self._steps and not self.has_run_out))


def _has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())

"""One process's part in a timing: the program runs on its own batches, until enough of its steps are timed."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import DataLoader, get_worker_info

from batchfit._compat import dynamo
from batchfit.core.records import Outcome, Trial
from batchfit.core.requests import Failure, TrialReply
from batchfit.data import loaders
from batchfit.data.source import with_count
from batchfit.devices.base import Device, DeviceSpec
from batchfit.programs.inside.opening import full_name, open_unnoticed
from batchfit.programs.inside.pace import world_size
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Order, Report
from batchfit.trial.control import Control, no_skipped_steps
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.stopwatch import Stopwatch
from batchfit.trial.wrapping import eager, traceless, wrapped


class ProgramTiming:
    """Samples are counted as the main loader yields them. Without one, each pass through the model counts as a batch.

    A step ends with the optimizer's step, or else as the next batch begins.
    """

    def __init__(self, order: Order, mailbox: Mailbox) -> None:
        self.stopwatch: Stopwatch | None = None  # from when the program has shown its device
        self._order, self._mailbox, self._learned = order, mailbox, order.learned
        self._device: Device | None = None
        self._samples = self._depth = 0
        self._is_last_batch = self._has_left = self._has_served = False
        self._finishing = threading.Lock()
        self._counting: weakref.WeakKeyDictionary[DataLoader, DataLoader] = weakref.WeakKeyDictionary()
        self._for_life, self._module_hooks = contextlib.ExitStack(), contextlib.ExitStack()
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        self._module_hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(traceless(self._on_call)))
        self._module_hooks.enter_context(nn.modules.module.register_module_forward_hook(traceless(self._on_return)))
        self._for_life.enter_context(register_optimizer_step_post_hook(eager(self._on_optimizer)))
        self._for_life.enter_context(dynamo.on_compilation(self._on_compilation))
        self._for_life.enter_context(no_skipped_steps())
        if self._learned.main_loader:
            self._iterate = DataLoader.__iter__
            DataLoader.__iter__ = lambda loader: self._on_pass(loader)  # type: ignore[assignment, return-value]
        elif self._learned.has_optimizer:
            self._for_life.enter_context(wrapped(torch.autograd, "backward", self._count_pass))

    @property
    def has_begun(self) -> bool:
        return self._device is not None or self._has_served

    @property
    def on_cpu(self) -> bool:
        return self._device is not None and self._device.spec.kind == "cpu"

    def leave(self) -> None:
        """In a forked helper."""
        self._has_left, self.stopwatch = True, None

    def on_error(self, error: BaseException) -> None:
        """One that the program catches is part of its time."""

    def lift_cap(self) -> None:
        """On the CPU, where that matters, a timing has none."""

    def halt(self, failure: Failure | None = None) -> None:
        """Reports, and waits for the caller to end the process."""
        self.finish(failure)
        self._mailbox.post("halt", failure is not None)
        while True:
            time.sleep(1)

    def stop_from_another_thread(self) -> None:
        self.finish()

    def finish(self, failure: Failure | None = None) -> None:
        with self._finishing:
            if self._has_left:
                return
            timed, request = self.stopwatch.timed() if self.stopwatch else None, self._order.request
            self.leave()
            trial = Trial(request.size, failure.outcome if failure else Outcome.FIT, pid=os.getpid())
            reply, rank = TrialReply(trial, failure, timed=timed), int(os.environ.get("RANK", 0))
            self._mailbox.post("report", Report(rank, world_size(), reply, has_worked=self.has_begun))

    def before_batch(self, loader: DataLoader) -> None:
        self._has_served = True
        if self._samples and not self._learned.has_optimizer:
            self._open(torch.device(self._learned.device or "cpu"))  # compiled code hides its modules
            self._end_step()
        if self.stopwatch:
            self.stopwatch.see_loader(loader)

    def after_batch(self, samples: int | None, is_last: bool) -> None:
        self._samples, self._is_last_batch = self._samples + (samples or self._order.request.size), is_last

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.fetching() if self.stopwatch else contextlib.nullcontext()

    def pause(self) -> None:
        if self.stopwatch:
            self.stopwatch.pause()

    def _on_compilation(self) -> None:
        if self.stopwatch:
            self.stopwatch.on_compilation()

    def _on_pass(self, loader: DataLoader) -> Iterator[object]:
        if self._has_left or get_worker_info() is not None:
            return self._iterate(loader)
        if loaders.describe_loader(loader) != self._learned.main_loader:
            self.pause()
            return self._iterate(loader)
        self._has_served = True  # the workers that it forks are no ranks
        if loaders.collates_samples(loader) and loader not in self._counting:
            # One copy for all passes, which keeps its persistent workers.
            self._counting[loader] = loaders.altered(loader, collate_fn=partial(with_count, loader.collate_fn))
        with self.fetching():
            batches = self._iterate(self._counting.get(loader, loader))
        return _TimedPass(self, loader, batches, is_counted=loader in self._counting)

    def _on_call(self, module: nn.Module, _: object) -> None:
        if not self._depth and (parameter := next(module.parameters(), None)) is not None:
            self._open(parameter.device)
            if not self._learned.main_loader and not self._learned.has_optimizer:
                self._end_step()
                self._count_pass()
        self._depth += 1

    def _on_return(self, *_: object) -> None:
        self._depth = max(0, self._depth - 1)

    def _count_pass(self, *_: object) -> None:
        self._samples += self._order.request.size

    def _on_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        for parameter in held_parameters([optimizer]) if self._device is None else ():
            self._open(parameter.device)
        self._end_step()
        if self._is_last_batch:  # evaluation and checkpoints follow, which no size changes
            self.pause()

    def _end_step(self) -> None:
        samples, self._samples = self._samples, 0
        if not (stopwatch := self.stopwatch) or not samples:
            return
        if self._learned.main_loader or self._learned.has_optimizer:
            self._module_hooks.close()  # they would slow every module's call
        stopwatch.end_step(samples)
        if stopwatch.is_done:
            self.halt()

    def _open(self, where: torch.device) -> None:
        order = self._order
        if self._device or self._has_left or get_worker_info() or order.learned.device not in (where.type, str(where)):
            return
        spec = DeviceSpec(full_name(where), order.settings.limit_bytes, order.caller, world_size())
        self._device = device = open_unnoticed(spec)
        control = Control(device, order.request, bool)
        if spec.memory_limit:
            device.set_baseline()
            control.cap()
        self._mailbox.post("beat", (control.cap_bytes if self.on_cpu else None, True, time.monotonic()))
        self.stopwatch = Stopwatch(device)


class _TimedPass:
    """What ``iter(loader)`` gives the program, for its main loader."""

    def __init__(self, timing: ProgramTiming, loader: DataLoader, batches: Iterator[Any], is_counted: bool) -> None:
        self._timing, self._loader, self._batches, self._is_counted = timing, loader, batches, is_counted
        self._batches_left = loaders.length_of(loader) or 0

    def __iter__(self) -> _TimedPass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> object:
        self._timing.before_batch(self._loader)
        try:
            with self._timing.fetching():
                batch = next(self._batches)
        except StopIteration:
            self._timing.pause()
            raise
        samples, batch = batch if self._is_counted else (None, batch)
        self._batches_left -= 1
        self._timing.after_batch(samples, is_last=not self._batches_left)
        return batch

    def __getattr__(self, name: str) -> object:
        return getattr(self._batches, name)

"""Find a program's steps for the stopwatch. It runs on its own batches, until enough of them are timed."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from batchfit.data import loaders
from batchfit.data.source import with_count
from batchfit.programs.inside.device_choice import DeviceChoice
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.run import TrialRun
from batchfit.trial.stopwatch import Stopwatch
from batchfit.trial.wrapping import eager, traceless, wrapped


class TimedSteps:
    """Samples are counted as the main loader yields them. Without one, each pass through the model counts as a batch.

    A step ends with the optimizer's step, or else as the next batch begins.
    """

    def __init__(self, trial: TrialRun, devices: DeviceChoice, halt: Callable[[], None]) -> None:
        self.has_served = False  # from then on, the processes that it forks are no ranks
        self._trial = trial
        self._devices = devices
        self._halt = halt
        self._learned = trial.recording.earlier
        self._samples = self._depth = 0
        self._is_last_batch = False
        self._counting: weakref.WeakKeyDictionary[DataLoader, DataLoader] = weakref.WeakKeyDictionary()
        self._for_life = contextlib.ExitStack()
        self._module_hooks = contextlib.ExitStack()
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        self._module_hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(traceless(self._on_call)))
        self._module_hooks.enter_context(nn.modules.module.register_module_forward_hook(traceless(self._on_return)))
        self._for_life.enter_context(register_optimizer_step_post_hook(eager(self._on_optimizer)))
        if self._learned.main_loader:
            self._iterate = DataLoader.__iter__
            DataLoader.__iter__ = lambda loader: self._on_pass(loader)  # type: ignore[assignment, return-value]
        elif self._learned.has_optimizer:
            self._for_life.enter_context(wrapped(torch.autograd, "backward", self._count_pass))

    @property
    def stopwatch(self) -> Stopwatch | None:
        """From when the program has shown its device."""
        return self._trial.stopwatch if self._trial.recorder.is_watching else None

    def before_batch(self, loader: DataLoader) -> None:
        self.has_served = True
        if self._samples and self._learned.device and not self._learned.has_optimizer:
            self._open(torch.device(self._learned.device))  # compiled code hides its modules
            self._end_step()
        if self.stopwatch:
            self.stopwatch.see_loader(loader)

    def after_batch(self, samples: int | None, is_last: bool) -> None:
        self._samples = self._samples + (samples or self._trial.request.size)
        self._is_last_batch = is_last

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.fetching() if self.stopwatch else contextlib.nullcontext()

    def pause(self) -> None:
        if self.stopwatch:
            self.stopwatch.pause()

    def _on_pass(self, loader: DataLoader) -> Iterator[object]:
        if not self._trial.recorder.is_watching:
            return self._iterate(loader)
        if loaders.describe_loader(loader) != self._learned.main_loader:
            self.pause()
            return self._iterate(loader)
        self.has_served = True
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
        self._samples += self._trial.request.size

    def _on_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        for parameter in held_parameters([optimizer]) if self._trial.device is None else ():
            self._open(parameter.device)
        self._end_step()
        if self._is_last_batch:  # evaluation and checkpoints follow, which no size changes
            self.pause()

    def _end_step(self) -> None:
        samples = self._samples
        self._samples = 0
        if not (stopwatch := self.stopwatch) or not samples:
            return
        if self._learned.main_loader or self._learned.has_optimizer:
            self._module_hooks.close()  # they would slow every module's call
        stopwatch.end_step(samples)
        if stopwatch.is_done:
            self._halt()

    def _open(self, device: torch.device) -> None:
        if self._trial.device is None and self._trial.recorder.is_watching:
            self._devices.see(device, runs=True)


class _TimedPass:
    """What ``iter(loader)`` gives the program, for its main loader."""

    def __init__(self, timing: TimedSteps, loader: DataLoader, batches: Iterator[Any], is_counted: bool) -> None:
        self._timing = timing
        self._loader = loader
        self._batches = batches
        self._is_counted = is_counted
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

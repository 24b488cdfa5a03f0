"""Watch a run from outside: through PyTorch's global hooks, and the batches that the run takes from its loader."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from batchfit._compat import dynamo
from batchfit.core.recording import Recording, StepEnd
from batchfit.core.records import Phase
from batchfit.data import batches
from batchfit.devices.base import AllocationTrace, Device
from batchfit.memory.trace import BatchExtents, Event, NotTracedError, StepKind
from batchfit.trial.heap_watch import HeapWatch
from batchfit.trial.loss_graph import note_meetings
from batchfit.trial.model_sizes import ModelSizes
from batchfit.trial.step_watch import StepWatch
from batchfit.trial.wrapping import eager, traceless, wrapped

# Activations are freed as gradients appear, so backward is not one line in the size, but each slice of it is.
_BACKWARD_SLICES = 8
_MOST_WATCHED_STEPS = 8  # of a run that does not say which steps have the worst batches


class Recorder:
    """Changes nothing in the run. ``heartbeat`` is called at every phase, with whether a compilation has begun."""

    def __init__(self, device: Device, heartbeat: Callable[[bool], None]) -> None:
        self.recording = Recording(device.growth_noise_bytes)
        self.trace: AllocationTrace | None = None
        self.events: list[Event] = []
        self.not_traced = ""  # why, on a device that should have a trace
        self.step_starts: dict[int, StepKind] = {}  # by their first event in the trace
        self.batch_extents: BatchExtents = {}
        self.compilations, self.max_split_bytes = 0, math.inf
        self._device, self._heartbeat, self._sizes = device, heartbeat, ModelSizes()
        self._phase: str = Phase.SETUP
        self._trains = True
        self._waiting = self._batch_bytes = 0  # of the batches that were taken together
        self._has_run = self._awaits_forward = self._in_optimizer = False
        self._called_model = 0
        self._resident_bytes: int | None = None
        self._gradient_hooks: list[RemovableHandle] = []
        self._step_watch = StepWatch(lambda: self._device, self._sizes)
        self.heap = HeapWatch(lambda: self._device, self._sizes, self.recording)
        self._is_timed = False
        self._timed_from: tuple[float, int] | None = None  # the clock and the samples so far, at a step's first batch

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            hooks.enter_context(dynamo.on_compilation(self._on_compilation))
            watch = self._step_watch
            before, after = (
                _both(self._before_module, watch.before_module),
                _both(watch.after_module, self._after_module),
            )
            hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(traceless(before)))
            hooks.enter_context(nn.modules.module.register_module_forward_hook(traceless(after)))
            # The watch reads first where a phase ends, so that the phase's peak finds its readings there.
            on_optimizer = _both(watch.on_optimizer, self._on_optimizer)
            hooks.enter_context(register_optimizer_step_pre_hook(eager(partial(on_optimizer, True))))
            hooks.enter_context(register_optimizer_step_post_hook(eager(partial(on_optimizer, False))))
            before, after = (
                _both(watch.before_backward, self._before_backward),
                _both(watch.after_backward, self._after_backward),
            )
            hooks.enter_context(wrapped(torch.autograd, "backward", before, after))
            hooks.enter_context(wrapped(torch.autograd, "backward", self._see_loss))
            heap = self.heap
            hooks.enter_context(wrapped(torch.autograd, "backward", heap.before_backward, heap.after_backward))
            # Before the first step, so that their sizes are known even if memory runs out at once.
            hooks.enter_context(wrapped(nn.Module, "to", self._see_model))
            hooks.enter_context(wrapped(nn.Module, "cuda", self._see_model))
            hooks.enter_context(wrapped(Optimizer, "__init__", self._see_optimizer))
            hooks.callback(self._unhook_gradients)
            hooks.callback(watch.stop)
            self._device.take_peak()
            yield

    def start_trace(self) -> None:
        try:
            self.trace = self._device.start_trace()
        except NotTracedError as reason:
            self.not_traced = str(reason)

    def stop_trace(self) -> None:
        """While the model is alive, so that what stays can be told from what is freed."""
        trace, self.trace = self.trace, None
        try:
            if trace:
                self.events, self.max_split_bytes = trace.stop(), trace.max_split_bytes
        except NotTracedError as reason:
            self.not_traced = str(reason)

    def start_step(self, kind: StepKind, trains: bool) -> None:
        self._device.finish_step()
        self._unhook_gradients()
        self._close_forward()
        self._mark(kind)
        self._trains, self._has_run, self._waiting = trains, False, 0
        (self._step_watch.start if kind == "worst" else self._step_watch.stop)()
        self._is_timed, self._timed_from = kind == "ordinary" and bool(self.recording.steps), None

    def leave_out(self) -> None:
        """What happens until the next step belongs to none."""
        self._mark("left out")

    def batch_taken(self, batch: list[object], samples: int, in_first: int) -> None:
        """``batch`` has one from each loader, and the first of them holds ``in_first`` samples."""
        if self._has_run:
            self._mark("micro-batch")
        if self.trace:
            # Batches that are taken ahead cannot be matched with their allocations.
            is_ahead = (position := self.trace.event_count()) in self.batch_extents or self._waiting
            self.batch_extents[position] = in_first, {} if is_ahead else batches.extents(batch[0])[0]
        self._batch_bytes = batches.bytes_of(batches.tensors(batch)) + (self._batch_bytes if self._waiting else 0)
        self._waiting += 1
        if self._is_timed and not self._timed_from:
            self._timed_from = time.perf_counter(), self.recording.samples
        self.recording.samples += samples
        if self._trains and not self.recording.steps:
            self._measure_models()
        self._expect_forward()

    def end_step(self) -> None:
        device, recording = self._device, self.recording
        device.finish_step()
        self._note_time()
        self._enter(Phase.LOADING)
        self._step_watch.finish()
        if len(recording.steps) < _MOST_WATCHED_STEPS:
            self._step_watch.start()
        figures = (device.tensor_bytes() or 0, self._batch_bytes, recording.peak_bytes or 0, device.retry_count())
        recording.steps.append(StepEnd(*figures, self.compilations))
        self._measure_models()

    def finish(self) -> None:
        self._enter(Phase.LOADING)
        recording, runtime = self.recording, self._device.baseline_bytes
        memory, activations = recording.memory, None
        if recording.steps and recording.phase_bytes:
            fixed = memory.weights_bytes + memory.gradients_bytes + (memory.optimizer_bytes or 0) + (runtime or 0)
            activations = max(0, max(recording.phase_bytes.values()) - fixed)
        step = self._step_watch.fullest
        recording.memory = replace(memory, activations_bytes=activations, runtime_bytes=runtime, step=step)

    def _note_time(self) -> None:
        steps, timed_from, self._timed_from = self.recording.steps, self._timed_from, None
        if timed_from and steps[-1].compilations == self.compilations:
            seconds, samples = time.perf_counter() - timed_from[0], self.recording.samples - timed_from[1]
            self.recording.sample_seconds.append(seconds / max(1, samples))

    def _expect_forward(self) -> None:
        # A compiled function hides the model's call; then the forward pass counts from here.
        self._enter(Phase.FORWARD if self._trains else Phase.EVALUATION)
        self._awaits_forward, self._has_run, self._resident_bytes = True, False, self._device.take_peak().tensor_bytes

    def _close_forward(self) -> None:
        if self._awaits_forward:
            self._note(Phase.RESIDENT, self._resident_bytes)
        self._awaits_forward = False

    def _before_module(self, module: nn.Module, _: object) -> None:
        if self._awaits_forward:
            self._see_model(module)
            self._awaits_forward, self._called_model = False, id(module)
            # Until now the last step's gradients may have been alive, which no size changes.
            forward, self._phase = self._phase, Phase.LOADING
            self._enter(forward)
            self._note(Phase.RESIDENT, self._device.take_peak().tensor_bytes)

    def _after_module(self, module: nn.Module, _: object, output: object) -> None:
        if id(module) == self._called_model and self._phase == Phase.FORWARD:
            self.recording.output_bytes = max(self.recording.output_bytes, batches.bytes_of(batches.tensors(output)))

    def _before_backward(self, *_: object) -> None:
        self._close_forward()
        self._enter(Phase.BACKWARD)
        self.recording.backward_passes += 1
        if not self._gradient_hooks:  # anew in each step: lazy and unfrozen layers change which parameters train
            self._hook_gradients()

    def _after_backward(self) -> None:
        self._has_run, self._waiting = True, max(0, self._waiting - 1)
        if self._waiting:  # the loop took a whole step's batches at once
            self._mark("micro-batch")
            self._expect_forward()
        elif self._in_optimizer:  # the passes ran in its closure
            self._enter(Phase.OPTIMIZER)

    def _on_optimizer(self, begins: bool, optimizer: Optimizer, *_: object) -> None:
        self._see_optimizer(optimizer)
        self._in_optimizer = begins
        if self._has_run:
            self._enter(Phase.OPTIMIZER if begins else Phase.LOADING)

    def _see_loss(self, *arguments: object) -> None:
        note_meetings(self.recording.meetings, self.recording.backward_passes, *arguments)

    def _on_compilation(self) -> None:
        self.compilations += 1
        self._heartbeat(True)

    def _see_model(self, module: nn.Module, *_: object) -> None:
        self._keep_model(module)

    def _keep_model(self, module: nn.Module) -> None:
        if id(module) not in self._sizes.models and next(module.parameters(), None) is not None:
            self._sizes.models[id(module)] = module
            self._measure_models()

    def _see_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._sizes.optimizers[id(optimizer)] = optimizer

    def _measure_models(self) -> None:
        if len(self.recording.steps) > 3:
            return
        self.recording.memory = self._sizes.measure(self._trains, bool(self.recording.steps))
        norms = self._sizes.batch_norms() if self._trains else []
        self.recording.has_batch_norm = bool(norms)
        self.recording.needs_two_samples = any(isinstance(norm, (nn.BatchNorm1d, nn.LazyBatchNorm1d)) for norm in norms)

    def _hook_gradients(self) -> None:
        trained = self._sizes.trained_parameters()
        total, passed, slices = batches.bytes_of(trained), 0, 0
        for index, parameter in enumerate(reversed(trained)):
            passed += batches.bytes_of([parameter])
            if index == 0 or passed * _BACKWARD_SLICES > total * slices:
                slices = passed * _BACKWARD_SLICES // max(total, 1) + 1
                enter = partial(self._enter, f"{Phase.BACKWARD} {index}")
                self._gradient_hooks.append(parameter.register_post_accumulate_grad_hook(enter))

    def _unhook_gradients(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def _mark(self, kind: StepKind) -> None:
        if self.trace:
            position = self.trace.event_count()
            if kind != "micro-batch" or position not in self.step_starts:
                self.step_starts[position] = kind

    def _enter(self, phase: str, *_: object) -> None:
        peak = self._device.take_peak()
        if peak.reserved_bytes is not None:
            self.recording.peak_bytes = max(self.recording.peak_bytes or 0, peak.reserved_bytes)
        self._note(self._phase, peak.tensor_bytes)
        self._phase = phase
        self._heartbeat(False)

    def _note(self, phase: str, count: int | None) -> None:
        if count is not None:
            self.recording.phase_bytes[str(phase)] = max(self.recording.phase_bytes.get(phase, 0), count)
            if phase != Phase.RESIDENT:  # which is a level, not a peak
                self._step_watch.on_peak(count)


def _both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        first(*arguments)
        second(*arguments)

    return call

"""Watch a run from outside, through PyTorch's global hooks."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info
from torch.utils.hooks import RemovableHandle

from batchfit.core.records import MemoryUse, Phase
from batchfit.data import batches
from batchfit.devices.base import AllocationTrace, BackwardWatch, Device
from batchfit.memory.trace import NotTracedError, StepKind
from batchfit.recording.recording import WITHOUT_GRADIENTS, Recording, StepEnd
from batchfit.trial.listener import Listener
from batchfit.trial.loss_graph import note_meetings
from batchfit.trial.model_sizes import ModelSizes, gradient_bytes
from batchfit.trial.phases import PhaseMeter
from batchfit.trial.step_watch import StepWatch
from batchfit.trial.wrapping import eager, traceless, wrapped

# Activations are freed as gradients appear, so backward is not one line in the size, but each slice of it is.
_BACKWARD_SLICES = 8
_MOST_WATCHED_STEPS = 8  # of a run that does not say which steps have the worst batches
_SETTLING_STEPS = 3  # by when the optimizer's state has replaced the guess of it
_SAMPLED_WORK = 12  # passes and optimizer's steps, as a scout counts no steps in a run that has no optimizer


class Recorder:
    """Writes the recording, and changes nothing in the run.

    Inside ``watching``, its hooks find the phases of a step by themselves: each outermost call of a model, each
    backward pass and each optimizer's step. Memory is read from ``attach`` on, which for a program comes only once it
    has shown its device. Whoever serves the batches says where turns and steps end. ``finish`` comes last.
    """

    def __init__(self, recording: Recording, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.recording = recording
        self.listener = Listener()
        self.phases = PhaseMeter(recording, self._on_peak)
        self.is_paused = False
        self.slices_backward = True  # it costs a hook on some parameters, which a walk with small batches is spared
        self._heartbeat = heartbeat
        self._sizes = ModelSizes()
        self._device: Device | None = None
        self._trace: AllocationTrace | None = None
        self._sample: AllocationTrace | None = None
        self._step_watch: StepWatch | None = None
        self._backward_watch = BackwardWatch()
        self._gradient_hooks: list[RemovableHandle] = []
        self._weights_in_baseline = False
        self._running: int | None = None  # the outermost module
        self._awaits_input = False  # the first tensor that this module, or one inside it, is called with
        self._in_backward = self._in_grad = self._in_optimizer = False
        self._work_at_step = 0
        self._training_compilations = 0
        # Known only where the batches are announced:
        self._trains = True
        self._has_run = False  # a backward pass, since the latest batch was taken
        self._waiting = self._batch_bytes = 0  # of the batches that were taken together
        self._is_timed = False
        self._timed_from: tuple[float, int] | None = None  # the clock and the samples so far, at a step's first batch

    @property
    def is_watching(self) -> bool:
        """A loader's forked worker has the hooks too, and must not touch the device."""
        return not self.is_paused and get_worker_info() is None

    @property
    def is_in_model(self) -> bool:
        return self._running is not None or self._in_backward or self._in_optimizer

    @property
    def position(self) -> int:
        """In the trace, while that is open."""
        return self._trace.event_count() if self._trace else 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(traceless(self._before_module)))
            hooks.enter_context(nn.modules.module.register_module_forward_hook(traceless(self._after_module)))
            hooks.enter_context(register_optimizer_step_pre_hook(eager(self._before_optimizer)))
            hooks.enter_context(register_optimizer_step_post_hook(eager(self._after_optimizer)))
            hooks.enter_context(wrapped(torch.autograd, "backward", self._before_backward, self._after_backward))
            hooks.enter_context(wrapped(torch.autograd, "grad", self._before_grad, self._after_grad))
            # Before the first step, so that their sizes are known even if memory runs out at once.
            hooks.enter_context(wrapped(nn.Module, "to", self._on_move))
            hooks.enter_context(wrapped(nn.Module, "cuda", self._on_move_to_cuda))
            hooks.enter_context(wrapped(Optimizer, "__init__", self._see_optimizer))
            hooks.enter_context(wrapped(nn.Module, "__setstate__", self._on_copy))
            hooks.callback(self._unhook_parameters)
            yield

    def attach(self, device: Device, holds_weights: bool = False) -> None:
        """``holds_weights``: the model was there before the baseline was taken."""
        self.recording.forget_figures()
        self._device = device
        self._weights_in_baseline = holds_weights
        self._step_watch = StepWatch(device, self._sizes)
        self._backward_watch = device.watch_backward(
            self.recording.heap, lambda: gradient_bytes(self._sizes.trained_parameters())
        )
        self.phases.attach(device)

    def start_trace(self) -> None:
        try:
            self._trace = self._device.start_trace() if self._device else None
        except NotTracedError as reason:
            self.recording.allocations.not_traced = str(reason)
        self.recording.allocations.is_open = self._trace is not None

    def stop_trace(self) -> None:
        """While the model is alive, so that what stays can be told from what is freed."""
        allocations = self.recording.allocations
        trace = self._trace
        if trace is None:
            return
        self._trace = None
        allocations.is_open = False
        try:
            allocations.events = trace.stop()
            allocations.rules = trace.rules
        except NotTracedError as reason:
            allocations.not_traced = str(reason)

    def start_sample(self) -> None:
        """In place of a trace: only the sizes of the first steps' blocks, for later trials to compare with theirs."""
        with contextlib.suppress(NotTracedError):
            self._sample = self._device.start_trace() if self._device else None

    def _stop_sample(self) -> None:
        if sample := self._sample:
            self._sample = None
            with contextlib.suppress(NotTracedError):
                self.recording.allocations.sample = sample.stop()

    def on_compilation(self) -> None:
        self.recording.compilations += 1
        if torch.is_grad_enabled():
            self._training_compilations += 1

    def unwind(self) -> None:
        """An error may have left the model, with no hook to say so."""
        self._running = None
        self._in_backward = False

    def start_step(self, kind: StepKind, trains: bool) -> None:
        """Of a short trial, whose steps are announced."""
        assert self._device and self._step_watch
        self._device.finish_step()
        self._mark(kind)
        self._trains = trains
        self._has_run = False
        self._waiting = 0
        self._is_timed = kind == "ordinary" and bool(self.recording.steps)
        self._timed_from = None
        if kind == "worst":
            self._step_watch.start()
        else:
            self._step_watch.stop()

    def leave_out(self) -> None:
        """What happens until the next step belongs to none."""
        self._mark("left out")

    def take_batch(self, batch: list[object], samples: int, in_first: int) -> None:
        """``batch`` has one from each loader, and the first of them holds ``in_first`` samples."""
        recording = self.recording
        if self._has_run:
            self._mark("micro-batch")
        if self._trace:
            # Batches that are taken ahead cannot be matched with their allocations.
            extents = recording.allocations.batch_extents
            position = self.position
            is_ahead = position in extents or self._waiting
            extents[position] = in_first, {} if is_ahead else batches.extents(batch[0])[0]
        self._batch_bytes = batches.bytes_of(batches.tensors(batch)) + (self._batch_bytes if self._waiting else 0)
        self._waiting += 1
        if self._is_timed and not self._timed_from:
            self._timed_from = time.perf_counter(), recording.samples
        recording.samples += samples
        if self._trains and not recording.steps:
            self._measure_models()
        self.unwind()
        self.begin_turn()

    def end_phase(self) -> None:
        self._enter(Phase.LOADING)

    def begin_turn(self) -> None:
        self._has_run = False
        if self.recording.work > _SAMPLED_WORK:
            self._stop_sample()
        self._enter(Phase.LOADING)
        self.phases.begin_turn()
        if not self._trains:
            self._enter(Phase.EVALUATION)

    def end_step(self) -> None:
        device = self._device
        recording = self.recording
        if device is None or self._step_watch is None:
            return
        device.finish_step()
        self._note_time()
        self._enter(Phase.LOADING)
        self.phases.begin_turn()
        self._step_watch.finish()
        if len(recording.steps) < _MOST_WATCHED_STEPS:
            self._step_watch.start()
        end = StepEnd(
            device.tensor_bytes() or 0,
            self._batch_bytes,
            recording.peak_bytes or 0,
            device.retry_count(),
            recording.compilations,
            self._training_compilations,
        )
        recording.steps.append(end)
        if self.slices_backward or len(recording.steps) <= _SETTLING_STEPS:
            self._measure_models()

    def finish(self) -> None:
        if self._device is None or self._step_watch is None:
            return
        recording = self.recording
        self.phases.finish()
        self.stop_trace()
        self._stop_sample()
        recording.memory = max(recording.memory, self._sizes_now(), key=_fixed_bytes)
        if recording.work > 1 and not recording.backward_passes and not self._sizes.optimizers:
            recording.memory = replace(recording.memory, gradients_bytes=0)  # it was taken to train, until now
        runtime = self._device.baseline_bytes
        activations = None
        if runtime and self._weights_in_baseline:
            runtime = max(0, runtime - recording.memory.weights_bytes)
        if recording.steps and recording.tensor_peak_bytes:
            activations = max(0, recording.tensor_peak_bytes - _fixed_bytes(recording.memory) - (runtime or 0))
        recording.memory = replace(
            recording.memory, activations_bytes=activations, runtime_bytes=runtime, step=self._step_watch.fullest
        )

    def _before_module(self, module: nn.Module, arguments: tuple[object, ...]) -> None:
        if self._in_backward or not self.is_watching:  # checkpointing calls modules in there
            return
        if self._running is None and (parameter := next(module.parameters(), None)) is not None:
            self.listener.on_device(parameter.device, runs=True)
            if not self._trains:
                self._begin_work(Phase.EVALUATION, module)
            else:
                self._begin_work(Phase.FORWARD if torch.is_grad_enabled() else WITHOUT_GRADIENTS, module)
            self._running = id(module)
            self._awaits_input = True
            self._see_model(module)
        if self._awaits_input and (first := _first_tensor(arguments)) is not None and not first.is_nested:
            self._awaits_input = False
            self.listener.on_input(first.shape)
        if self._step_watch:
            self._step_watch.before_module(module)

    def _after_module(self, module: nn.Module, _: object, output: object) -> None:
        if self._in_backward or not self.is_watching:
            return
        if self._step_watch:
            self._step_watch.after_module(module)
        if id(module) != self._running:
            return
        self._running = None
        self._awaits_input = False
        if self.phases.kind == WITHOUT_GRADIENTS:
            self._enter(Phase.LOADING)
            return
        self.listener.on_output(output)
        if self.phases.kind == Phase.FORWARD and self.recording.notes.inferred_step:
            self.recording.output_bytes = max(self.recording.output_bytes, batches.bytes_of(batches.tensors(output)))

    def _before_backward(self, *arguments: object) -> None:
        if not self.is_watching:
            return
        if (loss := _first_tensor(arguments)) is not None:
            self.listener.on_device(loss.device, runs=True)
        self._backward_watch.before()
        note_meetings(self.recording.meetings, self.recording.backward_passes, *arguments)
        # The step's watch reads first where a phase ends, so that the phase's peak finds its readings there.
        if self._step_watch:
            self._step_watch.before_backward()
        self._begin_work(Phase.BACKWARD)
        self._in_backward = True
        self.recording.backward_passes += 1
        self.recording.allocations.is_captured = bool(self._device and self._device.is_capturing())
        if self.slices_backward:
            self._hook_gradients()

    def _after_backward(self) -> None:
        if not self._in_backward:
            return
        self._in_backward = False
        self._unhook_gradients()
        if self._step_watch:
            self._step_watch.after_backward()
        self.listener.on_backward_end()
        self._has_run = True
        self._waiting = max(0, self._waiting - 1)
        if self._waiting:  # the loop took a whole step's batches at once
            self._mark("micro-batch")
            self.begin_turn()
        else:
            self._enter(Phase.OPTIMIZER if self._in_optimizer else Phase.LOADING)  # the passes may run in its closure
        self._backward_watch.after()

    def _before_grad(self, *arguments: object) -> None:
        """In a run with neither modules nor an optimizer, nothing else shows a step."""
        self._in_grad = not (self._sizes.models or self._sizes.optimizers or self._in_backward)
        if self._in_grad:
            self._before_backward(*arguments)

    def _after_grad(self) -> None:
        if self._in_grad:
            self._after_backward()

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_watching:
            return
        self._see_optimizer(optimizer)
        self._in_optimizer = True
        if self._step_watch:
            self._step_watch.on_optimizer(True)
        self._begin_work(Phase.OPTIMIZER)

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_watching:
            return
        self._in_optimizer = False
        if self._step_watch:
            self._step_watch.on_optimizer(False)
        self._enter(Phase.LOADING)
        if self.recording.work != self._work_at_step:  # else it is a wrapper's step around the real one
            self._work_at_step = self.recording.work
            self.recording.optimizer_steps += 1
            self.listener.on_optimizer_step(optimizer)

    def _on_move(self, module: nn.Module, *arguments: object) -> None:
        if not self.is_watching:
            return
        try:
            device = torch.device(arguments[0])  # type: ignore[call-overload]
        except (IndexError, RuntimeError, TypeError):  # a dtype, say
            pass
        else:
            self.listener.on_device(device, runs=False)
        self._see_model(module)

    def _on_move_to_cuda(self, module: nn.Module, device: object = None) -> None:
        self._on_move(module, "cuda" if device is None else device)

    def _on_copy(self, *_: object) -> None:
        if self.recording.work and self.is_watching:
            self.listener.on_copy()

    def _on_peak(self, kind: str, used_bytes: int, rise_bytes: int) -> None:
        if self._step_watch:
            self._step_watch.on_peak(used_bytes)
        self.listener.on_phase(kind, used_bytes - rise_bytes, used_bytes)

    def _begin_work(self, kind: str, module: nn.Module | None = None) -> None:
        self.phases.site = self.listener.locate(kind, module)
        self.recording.work += 1
        if kind == Phase.BACKWARD:
            self.phases.enter_backward(kind if self.slices_backward else f"whole {kind}")
        else:
            self.phases.enter(kind)
        self._heartbeat()
        self.listener.on_work()

    def _enter(self, kind: str, *_: object) -> None:
        self.phases.enter(kind)
        self._heartbeat()

    def _mark(self, kind: StepKind) -> None:
        starts = self.recording.allocations.step_starts
        if self._trace and (kind != "micro-batch" or self.position not in starts):
            starts[self.position] = kind

    def _note_time(self) -> None:
        recording = self.recording
        timed_from = self._timed_from
        self._timed_from = None
        if timed_from and recording.steps[-1].compilations == recording.compilations:
            started, samples = timed_from
            recording.sample_seconds.append((time.perf_counter() - started) / max(1, recording.samples - samples))

    def _see_model(self, module: nn.Module) -> None:
        if id(module) not in self._sizes.models and next(module.parameters(), None) is not None:
            self._sizes.models[id(module)] = module
            self._measure_models()

    def _see_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._sizes.optimizers[id(optimizer)] = optimizer

    def _measure_models(self) -> None:
        recording = self.recording
        if len(recording.steps) > _SETTLING_STEPS:
            recording.memory = max(recording.memory, self._sizes_now(), key=_fixed_bytes)
            return
        recording.memory = self._sizes_now()
        norms = self._sizes.batch_norms() if self._has_gradients else []
        recording.has_batch_norm = bool(norms)
        recording.needs_two_samples = any(isinstance(norm, (nn.BatchNorm1d, nn.LazyBatchNorm1d)) for norm in norms)

    @property
    def _has_gradients(self) -> bool:
        """Until a step has shown it, a run is taken to train, unless it says otherwise."""
        return self.recording.backward_passes > 0 or (self._trains and not self.recording.steps)

    def _sizes_now(self) -> MemoryUse:
        return self._sizes.measure(self._has_gradients, has_stepped=bool(self.recording.steps))

    def _hook_gradients(self) -> None:
        """Anew for each pass: lazy and unfrozen layers change which parameters train."""
        trained = self._sizes.trained_parameters()
        total = batches.bytes_of(trained)
        passed = slices = 0
        for index, parameter in enumerate(reversed(trained)):
            passed += batches.bytes_of([parameter])
            if index == 0 or passed * _BACKWARD_SLICES > total * slices:
                slices = passed * _BACKWARD_SLICES // max(total, 1) + 1
                enter = partial(self._enter, f"{Phase.BACKWARD} {index}")
                self._gradient_hooks.append(parameter.register_post_accumulate_grad_hook(enter))

    def _unhook_parameters(self) -> None:
        self._unhook_gradients()
        if self._step_watch:
            self._step_watch.stop()

    def _unhook_gradients(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()


def _first_tensor(arguments: tuple[object, ...]) -> torch.Tensor | None:
    first = arguments[0] if arguments else None
    if isinstance(first, (list, tuple)) and first:
        first = first[0]
    return first if isinstance(first, torch.Tensor) else None


def _fixed_bytes(use: MemoryUse) -> int:
    return use.weights_bytes + use.gradients_bytes + (use.optimizer_bytes or 0)

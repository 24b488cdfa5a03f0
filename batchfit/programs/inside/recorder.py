"""The recorder, for a run whose structure is unknown: phases are named by where they are called from."""

import contextlib
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from batchfit.core.recording import Recording
from batchfit.core.records import Phase
from batchfit.devices.base import Device, DeviceSpec, Peak
from batchfit.memory.events import Event
from batchfit.memory.thinning import reaching_outside
from batchfit.memory.trace import StepKind
from batchfit.memory.whole_run import heaviest_late_step
from batchfit.programs.inside.line_tracer import PACKAGE, LineTracer
from batchfit.programs.records import Line
from batchfit.report.programs import place
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.recorder import Recorder
from batchfit.trial.wrapping import wrapped

_PLUMBING = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_BETWEEN, _INFERENCE = "between steps", f"{Phase.FORWARD} without gradients"
_MOST_TRACED_STEPS, _MOST_TRACED_EVENTS = 12, 1_500_000
_EARLY_PHASES = 6
SMALL_BATCHES = ", small batches"


class Listener(Protocol):
    """What the recorder tells the trial."""

    def on_device(self, device: torch.device, runs: bool) -> None: ...

    def on_call(self, site: str, where: str) -> None: ...

    def on_input(self, site: str, where: str, shape: tuple[int, ...]) -> None: ...

    def on_lasting_change(self, what: str, count: int) -> None: ...

    def on_pause_between_steps(self, rise_bytes: int, peak_bytes: int) -> None: ...

    def on_step(self) -> None: ...


class ProgramRecorder(Recorder):
    def __init__(self, listener: Listener, tracer: LineTracer, heartbeat: Callable[[bool], None]) -> None:
        super().__init__(_NoDevice(DeviceSpec("meta")), heartbeat)
        self.is_paused = False
        self.work = self.optimizer_steps = 0  # ``work`` counts calls of models, backward passes and optimizer steps
        self.loop_name = ""
        self.has_small_batches = self.slices_backward = self.awaits_worst = False
        self.counts_optimizer_steps = True
        self.model_lines: set[Line] = set()
        self.largest_inputs: dict[str, int] = {}
        self.worst_steps: set[int] = set()
        self.is_opening = True  # in the first steps, from which replays build longer runs
        self.turn_starts: list[int] = []  # in the trace
        self.piling_turn_ends: list[int] = []
        self.all_events: list[Event] = []
        self.piled_bytes = 0  # as this turn began
        self.unpiled_phase_bytes: dict[str, int] = {}
        self._listener, self._tracer = listener, tracer
        self._running: int | None = None  # the outermost module
        self._awaits_input: tuple[str, str] | None = None
        self._in_backward = False
        self._site, self._work_at_step = "", 0
        self._stepped: set[int] = set()  # optimizers, since the last step ended
        self._ordinals: dict[int, int] = {}
        self._phase_start_bytes = self._turn_start_bytes = 0
        self._most_added_bytes = [0, 0]  # by a forward pass without gradients, and with them
        self._step_positions: list[int] = []
        self.step_ends: list[int] = []
        self._between_phases: Counter[str] = Counter()

    @property
    def is_in_model(self) -> bool:
        return self._running is not None or self._in_backward or self._in_optimizer

    @property
    def device_kind(self) -> str:
        return self._device.spec.kind

    def attach(self, device: Device, traces: bool) -> None:
        self._device, self.recording, self._phase = device, Recording(device.growth_noise_bytes), Phase.SETUP
        if traces:
            self.start_trace()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), wrapped(nn.Module, "__setstate__", self._on_copy):
            yield

    def kept_bytes(self) -> int:
        return self._device.kept_bytes() or 0

    def unwind(self) -> None:
        """An error has left the model, with no hook to say so."""
        self._running, self._in_backward = None, False

    def begin_pass(self) -> None:
        self._enter(_BETWEEN)  # what came after the last pass belongs to that one
        if self.trace and not self.recording.steps:
            self._step_positions = [self.trace.event_count()]
            self.turn_starts += self._step_positions

    def end_turn(self, has_worked: bool) -> None:
        """The run asks a loop for more."""
        self._turn_start_bytes = 0
        if self.trace and has_worked:
            self.turn_starts.append(self.trace.event_count())
        if self._stepped or (has_worked and not self.counts_optimizer_steps):
            self._end_step()
        elif has_worked and self.trace and self.is_opening and self._step_positions:
            self.step_starts.setdefault(self.trace.event_count(), "micro-batch")
        self._enter(_BETWEEN)

    def measure_models(self) -> None:
        self.recording.memory = max(
            self.recording.memory,
            self._sizes.measure(self.recording.backward_passes > 0, self.optimizer_steps > 0),
            key=lambda use: use.weights_bytes + use.gradients_bytes + (use.optimizer_bytes or 0),
        )

    def finish(self) -> None:
        self._enter(_BETWEEN)
        self._close_trace()
        self.measure_models()
        super().finish()
        phases = self.recording.phase_bytes
        if forward := max((used for name, used in phases.items() if name.startswith(Phase.FORWARD)), default=0):
            # For the search's first guess. Evaluation often has a size of its own.
            added = self._most_added_bytes[True] or self._most_added_bytes[False]
            phases |= {str(Phase.FORWARD): forward, str(Phase.RESIDENT): forward - added}
        if self.recording.memory.runtime_bytes and self._device.spec.kind == "cpu":
            # The program had built its model before it could be measured.
            memory = self.recording.memory
            runtime, activations = memory.runtime_bytes or 0, memory.activations_bytes or 0
            self.recording.memory = replace(
                memory,
                runtime_bytes=max(0, runtime - memory.weights_bytes),
                activations_bytes=activations + min(runtime, memory.weights_bytes),
            )

    def _before_module(self, module: nn.Module, arguments: object) -> None:
        if self.is_paused or self._in_backward:
            return
        if self._running is None:
            if (parameter := next(module.parameters(), None)) is None:
                return
            self._listener.on_device(parameter.device, True)
            kind = Phase.FORWARD if torch.is_grad_enabled() else _INFERENCE
            self._awaits_input = self._begin_work(f"{kind} of {type(module).__name__}")
            self._running = id(module)
            self._turn_start_bytes = self._turn_start_bytes or self._phase_start_bytes
            self._see_model(module)
        if self._awaits_input and isinstance(arguments, tuple) and arguments:
            first = arguments[0][0] if isinstance(arguments[0], (list, tuple)) and arguments[0] else arguments[0]
            if isinstance(first, torch.Tensor) and not first.is_nested:
                (site, where), self._awaits_input = self._awaits_input, None
                self.largest_inputs[site] = max(self.largest_inputs.get(site, 0), first.numel())
                self._listener.on_input(site, where, tuple(first.shape))

    def _after_module(self, module: nn.Module, _: object, output: object) -> None:
        if id(module) == self._running:
            self._running = self._awaits_input = None
            if not torch.is_grad_enabled():
                self._enter(_BETWEEN)

    def _before_backward(self, *arguments: object) -> None:
        if self.is_paused or self._in_backward:
            return
        loss = arguments[0][0] if arguments and isinstance(arguments[0], (list, tuple)) else (*arguments, None)[0]
        if isinstance(loss, torch.Tensor):
            self._listener.on_device(loss.device, True)
        self._begin_work(Phase.BACKWARD if self.slices_backward else f"whole {Phase.BACKWARD}")
        self._in_backward, self._turn_start_bytes = True, -1  # what follows has gradients beside it
        self.recording.backward_passes += 1
        if self.slices_backward:
            self._hook_gradients()

    def _after_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            self._unhook_gradients()
            self._enter(Phase.OPTIMIZER if self._in_optimizer else _BETWEEN)

    def _on_optimizer(self, begins: bool, optimizer: Optimizer, *_: object) -> None:
        if self.is_paused:
            return
        self._see_optimizer(optimizer)
        self._in_optimizer = begins
        if begins:
            self._begin_work(Phase.OPTIMIZER)
            return
        self._enter(_BETWEEN)
        if self.work == self._work_at_step:  # a wrapper's step around the real one
            return
        self._work_at_step, self.optimizer_steps = self.work, self.optimizer_steps + 1
        trained = sum(parameter.grad is not None for parameter in held_parameters([optimizer]))
        ordinal = self._ordinals.setdefault(id(optimizer), min(len(self._ordinals), 8))
        self._listener.on_lasting_change(f"optimizer {ordinal}", trained)
        if id(optimizer) in self._stepped:  # in a loop that asks for nothing
            self._end_step()
        else:
            self._stepped.add(id(optimizer))

    def _on_copy(self, *_: object) -> None:
        if self.work and not self.is_paused:
            self._listener.on_lasting_change("a copy of a model", 1)

    def _see_model(self, module: nn.Module, *arguments: object) -> None:
        """On ``to`` and ``cuda``. With no argument, as from a hook, it tells nothing of the device."""
        if self.is_paused:
            return
        for argument in arguments[:1]:
            with contextlib.suppress(RuntimeError, TypeError):  # a dtype, say
                self._listener.on_device(torch.device(argument), False)  # type: ignore[call-overload]
        self._keep_model(module)

    def _begin_work(self, kind: str) -> tuple[str, str]:
        frame: FrameType | None = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
            frame = frame.f_back
        assert frame is not None
        self._tracer.watch_errors(frame)
        line = (os.path.abspath(frame.f_code.co_filename), frame.f_lineno)
        if kind.startswith(Phase.FORWARD):
            self.model_lines.add(line)
        self._site = f" at {os.path.basename(line[0])}:{line[1]}"
        self.work += 1
        self._enter(kind)
        site = f"{kind.removeprefix('whole ')}{self._site}"
        self._listener.on_call(site, where := place(*line))
        return site, where

    def _end_step(self) -> None:
        self._stepped.clear()
        self.end_step()
        if self.trace:
            self.turn_starts.append(self.trace.event_count())
            self.step_ends.append(self.turn_starts[-1])
        if self.trace and self.is_opening:
            self._step_positions = [*(self._step_positions or [0]), self.turn_starts[-1]]
            done = len(self._step_positions) - 1
            is_proved = done >= max(self.worst_steps, default=1) + 2 and not self.awaits_worst
            self.is_opening = not (is_proved or self.has_small_batches or done >= _MOST_TRACED_STEPS)
        if self.trace and not self.is_opening and self.turn_starts[-1] > _MOST_TRACED_EVENTS:
            self._close_trace()
        self._listener.on_step()

    def _close_trace(self) -> None:
        if not self.trace:
            return
        self.stop_trace()
        *starts, end = self._step_positions or [0]
        worst = self.worst_steps or {1}
        kinds: dict[int, StepKind] = {at: "worst" if n in worst else "ordinary" for n, at in enumerate(starts)}
        parts = {at: kind for at, kind in self.step_starts.items() if starts and starts[0] < at < end}
        later_ends = [at for at in self.step_ends if at >= end]
        self.all_events, opening = self.events, self.events[:end]
        if starts and (late := heaviest_late_step(self.events, later_ends, self.piling_turn_ends)):
            # Longer runs repeat it as they do a worst batch. They leave out what lies between.
            opening += reaching_outside(self.events[end : late[0]])
            kinds[end], kinds[len(opening)] = "left out", "rare"
            opening += self.events[late[0] : late[1]]
        self.events, self.step_starts = opening, parts | kinds

    def _enter(self, phase: str, *_: object) -> None:
        peak = self._device.take_peak()
        if peak.reserved_bytes is not None:
            self.recording.peak_bytes = max(self.recording.peak_bytes or 0, peak.reserved_bytes)
        if (used := peak.tensor_bytes) is not None:
            self._note(self._phase, used)
            # A pile that is joined at every turn takes more each time, which only the first turns are free of.
            self._between_phases[self._phase] += self._phase.startswith(_BETWEEN)
            if self._between_phases[self._phase] <= _EARLY_PHASES:
                unpiled = self.unpiled_phase_bytes
                unpiled[self._phase] = max(unpiled.get(self._phase, 0), used - self.piled_bytes)
            if self._phase.startswith(_BETWEEN):
                self._listener.on_pause_between_steps(used - self._phase_start_bytes, used)
            elif self._phase.startswith(Phase.FORWARD) and self._turn_start_bytes > 0 and self.work > 1:
                added, trains = self._most_added_bytes, not self._phase.startswith(_INFERENCE)
                added[trains] = max(added[trains], used - self._turn_start_bytes)
            self._phase_start_bytes = self._device.take_peak().tensor_bytes or 0
        phase = _BETWEEN if phase == Phase.LOADING else phase
        detail = SMALL_BATCHES if self.has_small_batches else "" if phase == _BETWEEN else self._site
        self._phase = f"{phase}{detail} in {self.loop_name}"
        self._heartbeat(False)


class _NoDevice(Device):
    """Until the program shows which one it uses. Opening one earlier could pick the wrong card, or break a fork."""

    @classmethod
    def count(cls) -> int:
        return 0

    def budget_bytes(self) -> None:
        return None

    reserved_bytes = tensor_bytes = budget_bytes

    def cap(self, limit_bytes: int | None) -> None:
        pass

    def take_peak(self) -> Peak:
        return Peak(None, None)

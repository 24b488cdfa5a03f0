"""Fast-forward a program: tell the book what its loops do, ask the pacing what comes next, and stop in time."""

import inspect
import os
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from batchfit.core.settings import MIN_STEPS
from batchfit.core.users_code import PACKAGE
from batchfit.pacing import ending, fast_forward
from batchfit.programs.inside.clock import Clock
from batchfit.programs.inside.device_choice import DeviceChoice
from batchfit.programs.inside.holders import largest_holder
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.named_numbers import read_named_numbers
from batchfit.programs.inside.ranks import Ranks, world_size
from batchfit.programs.records import Inputs, Line, Order
from batchfit.programs.source_lines import Reach, Source
from batchfit.recording import piles
from batchfit.recording.loop_book import LoopBook, Reading
from batchfit.recording.loops import SMALL, SMALL_SIZE, Loop, Pass
from batchfit.report.text import place
from batchfit.trial.listener import Listener
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.run import TrialRun

_PLUMBING = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_MOST_TRACED_EVENTS = 1_500_000  # about 200 MB of the program's host memory
_MOST_OPTIMIZERS = 8  # that are told apart; a program may make one for every epoch
_BRANCH_CHECK_STEPS = 100  # a check walks the whole source


class Steering(Listener):
    """The part of fast-forwarding that has effects. ``Loaders`` and ``Ranges`` call it for each item that they serve.

    The recorder calls it whenever a model works. A step ends with the turn in which an optimizer stepped, or with every
    turn that worked if there is no optimizer.
    """

    def __init__(
        self,
        order: Order,
        trial: TrialRun,
        devices: DeviceChoice,
        tracer: LineTracer,
        ranks: Ranks,
        inputs: Callable[[], Inputs],
    ) -> None:
        self.book = LoopBook(trial.recording)
        self.clock = Clock(order.seconds)
        self.recording = trial.recording
        self.recorder = trial.recorder
        self.model_lines: set[Line] = set()
        self.lines_by_place: dict[str, Line] = {}
        self.largest_inputs: dict[str, int] = {}  # by call
        self.world_size = 1
        self.after_work: Callable[[], None] = lambda: None
        self.after_step: Callable[[], None] = lambda: None
        self.after_turn: Callable[[], None] = lambda: None
        self._may_extend = order.may_extend
        self._trial = trial
        self._devices = devices
        self._tracer = tracer
        self._ranks = ranks
        self._inputs = inputs
        self._call = ("", "")  # the latest one's name, and its place
        self._stepped: set[int] = set()  # optimizers, since the last step ended
        self._ordinals: dict[int, int] = {}
        self._has_read_numbers = False
        self._branches_checked_at = -1
        self.recorder.listener = self
        self.recorder.slices_backward = False
        tracer.on_new_line = self._on_new_line

    def begin(self, loop: Loop, length: int | None) -> Pass:
        self.recorder.end_phase()  # what came after the last pass belongs to that one
        return self.book.begin(loop, length, self._read())

    def arrive(self, run: Pass) -> None:
        """The program asks for the next item, so the turn of the one before is over."""
        loop = run.loop
        recording = self.recording
        if recording.work:
            self.clock.tick()
        has_worked = self.book.arrive(run, self._read())
        if loop.works:
            self._look_around(run)
        if has_worked or not loop.is_range:
            self._end_turn(has_worked and not loop.inner)
        self.book.prove_news(self._ranks.exchange_news(recording.course.novelty.count))
        if recording.work:
            self._pass_turn()

    def choose_batch(self, run: Pass) -> int:
        self._set_pile_goals([run.loop])
        choice = fast_forward.next_batch(self.recording, run, self.clock.spent)
        kind, cuts_pass = self._ranks.agree(run, choice.kind, choice.cuts_pass)
        if cuts_pass:
            turns = f"{run.index + 2:,} of {run.length:,}" if run.length else f"{run.index + 2:,}"
            self._log(run.loop, "was cut", f"after {turns} turns of pass {run.number + 1}", choice.reason)
        elif kind == SMALL and not run.loop.was_lightened and self.recording.request.size > SMALL_SIZE:
            self._log(run.loop, "got small batches", f"from turn {run.loop.turns + 1:,}", choice.reason)
        self.book.serve_batch(run, kind, bool(cuts_pass), self.clock.seconds)
        self._name_phases(run.loop)
        return kind

    def choose_index(self, run: Pass) -> int:
        index = run.index + 1
        if run.works:
            self._set_pile_goals([run.loop, *fast_forward.driven_by(self.recording, run.loop)])
            choice = fast_forward.next_index(self.recording, run, self.clock.spent)
            (index,) = self._ranks.agree(run, choice.value)
            if index > run.index + 1:
                self._log(run.loop, "was cut", f"from turn {run.index + 1:,} to {index + 1:,}", choice.reason)
        self.book.serve_index(run, index, self.clock.seconds)
        self._name_phases(run.loop)
        return index

    def reason_to_stop(self) -> str:
        if self._may_extend:
            self.clock.limit = ending.extended_limit(self.recording, self.clock.spent)
        return ending.reason_to_stop(self.recording, self.clock.spent)

    def on_device(self, device: torch.device, runs: bool) -> None:
        self._devices.see(device, runs)

    def locate(self, kind: str, module: nn.Module | None) -> str:
        frame: FrameType | None = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
            frame = frame.f_back
        assert frame is not None
        self._tracer.watch_errors(frame)
        file = os.path.abspath(frame.f_code.co_filename)
        line = frame.f_lineno
        site = f" at {os.path.basename(file)}:{line}"
        if module is not None:
            self.model_lines.add((file, line))
            site = f" of {type(module).__name__}{site}"
        self._call = f"{kind}{site}", place(file, line)
        return site

    def on_work(self) -> None:
        self.after_work()
        self.book.note_call(*self._call)
        self.clock.tick()
        self._pass_turn()

    def on_input(self, shape: torch.Size) -> None:
        name, where = self._call
        self.largest_inputs[name] = max(self.largest_inputs.get(name, 0), shape.numel())
        self.book.note_input(name, where, tuple(shape))

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        trained = sum(parameter.grad is not None for parameter in held_parameters([optimizer]))
        ordinal = self._ordinals.setdefault(id(optimizer), min(len(self._ordinals), _MOST_OPTIMIZERS))
        self.book.note_lasting_change(f"optimizer {ordinal}", trained)
        if id(optimizer) in self._stepped:  # in a loop that asks for nothing
            self._end_step()
        else:
            self._stepped.add(id(optimizer))

    def on_copy(self) -> None:
        self.book.note_lasting_change("a copy of a model", 1)

    def on_pause(self, rise_bytes: int, peak_bytes: int) -> None:
        self.book.note_pause(rise_bytes, peak_bytes)

    def _read(self) -> Reading:
        device = self._trial.device
        return Reading((device and device.kept_bytes()) or 0, self.recorder.position, self.clock.seconds)

    def _look_around(self, run: Pass) -> None:
        """Adds to the recording what the pacing is about to need of the program's text, and of its objects."""
        recording = self.recording
        course = self.recording.course
        loop = run.loop
        if not self._has_read_numbers:
            self._has_read_numbers = True
            course.named_numbers, course.intervals = read_named_numbers(self._inputs())
        if fast_forward.is_past_usual_walk(loop) and self._branches_checked_at != loop.steps // _BRANCH_CHECK_STEPS:
            self._branches_checked_at = loop.steps // _BRANCH_CHECK_STEPS
            reach = Reach(self._tracer.sources.values(), self._tracer.lines(), self.model_lines)
            course.has_waiting_branch = reach.has_waiting_branch(self._tracer.lines(True, False))
        if recording.request.scouts and loop.holder is None and piles.pile_so_far(run.levels):
            loop.holder = largest_holder(recording.device.name.partition(":")[0])

    def _set_pile_goals(self, loops: list[Loop]) -> None:
        for loop in loops:
            if (
                not loop.current
                or (goal := fast_forward.pile_goal(self.recording, loop.current, self.clock.spent)) is None
            ):
                continue
            how = (
                f"built for {goal:,} turns" if goal else "computed, since it is small or this trial has no time for it"
            )
            self.recording.note_decision(f"the pile of {loop.where} is {how}", (loop.name, "pile"))
            self.book.set_pile_goal(loop.current, goal)

    def _end_turn(self, has_worked: bool) -> None:
        has_optimizer = self.recording.request.scouts or self.recording.earlier.has_optimizer
        if self._stepped or (has_worked and not has_optimizer):
            self._end_step()
        elif has_worked:
            self.book.end_micro_batch(self.recorder.position)
        self.recorder.begin_turn()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._trial.end_step()
        self.book.end_step(position := self.recorder.position)
        if position > _MOST_TRACED_EVENTS and not self.recording.allocations.is_opening:
            self.recorder.stop_trace()
        self.world_size = max(self.world_size, world_size())
        self.after_step()

    def _pass_turn(self) -> None:
        self._tracer.set_stage(self.recording.course.is_full)
        self.after_turn()

    def _name_phases(self, loop: Loop) -> None:
        self.recorder.phases.loop_name = loop.name
        self.recorder.phases.has_small_batches = self.book.has_small_batches
        is_measuring = loop.is_proving or loop.turns <= MIN_STEPS + loop.lag
        self.recorder.slices_backward = self.recording.course.is_full and is_measuring

    def _on_new_line(self, source: Source, line: int) -> None:
        if self.recording.work and not self.recorder.is_paused and line in source.eventful_lines:
            self.book.note_line(where := place(source.file, line))
            self.lines_by_place[where] = (source.file, line)

    def _log(self, loop: Loop, verb: str, details: str, reason: str) -> None:
        text = f"the loop at {loop.where} {verb} {details}, since {reason}"
        self.recording.note_decision(text, (loop.where, verb, reason))

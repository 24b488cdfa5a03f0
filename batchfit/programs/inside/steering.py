"""Fast-forward a program: tell the book what its loops do, ask the pacing what comes next, and stop in time."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from batchfit.core.records import Phase
from batchfit.core.settings import MIN_STEPS
from batchfit.core.users_code import PACKAGE
from batchfit.pacing import ending, fast_forward, stops
from batchfit.programs.inside.clock import Clock
from batchfit.programs.inside.device_choice import DeviceChoice
from batchfit.programs.inside.draws import Draws
from batchfit.programs.inside.foresight import Foresight
from batchfit.programs.inside.graphs import Graphs
from batchfit.programs.inside.held_values import held_values, names_of_models
from batchfit.programs.inside.holders import largest_holder
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.named_numbers import read_named_numbers
from batchfit.programs.inside.ranks import Ranks, world_size
from batchfit.programs.reach import Reach
from batchfit.programs.records import Inputs, Line, Order
from batchfit.programs.source_lines import Source
from batchfit.recording import piles
from batchfit.recording.cost_book import CostBook
from batchfit.recording.loop_book import LoopBook, Reading
from batchfit.recording.loops import SMALL, SMALL_SIZE, WHOLE_RUN, Loop, Pass
from batchfit.recording.recording import WITHOUT_GRADIENTS
from batchfit.report.text import place
from batchfit.trial.listener import Listener
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.run import TrialRun

_PLUMBING = (os.path.dirname(torch.__file__) + os.sep, PACKAGE)
_MOST_TRACED_EVENTS = 1_500_000  # about 200 MB of the program's host memory
_MOST_OPTIMIZERS = 8  # that are told apart; a program may make one for every epoch
_MOST_IDLE_PASSES = 3  # after which a loop is taken to run no model, and costs nothing more
_LEAST_INTERVAL = 100  # steps; the walk meets what comes more often
_BRANCH_CHECK_STEPS = 100  # a check walks the whole source


class OwnData(Protocol):
    """What a loop with no loader makes its batches from."""

    def find(self, run: Pass, held: Mapping[str, object]) -> None: ...

    def find_again(self, run: Pass, held: Callable[[], Mapping[str, object]]) -> None: ...

    def begin_turn(self, loop: Loop, kind: int) -> None: ...

    def end_turn(self, run: Pass) -> None: ...


class Steering(Listener):
    """The part of fast-forwarding that has effects. The loops' stand-ins call it for each item that they serve.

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
        self.foresight = Foresight(trial.recording)
        self.own_data: OwnData | None = None
        self.clock = Clock(order.seconds, ending.MOST_SECONDS if order.may_extend else 0, order.earlier_ticks)
        self.recording = trial.recording
        self.recorder = trial.recorder
        self.model_lines: set[Line] = set()
        self.model_names: set[str] = set()
        self.largest_inputs: dict[str, int] = {}  # by call
        self.has_rows_for_samples = False  # in a model's input, so that batches are padded rather than packed
        self.world_size = 1
        self.after_work: Callable[[], None] = lambda: None
        self.after_step: Callable[[], None] = lambda: None
        self.after_turn: Callable[[], None] = lambda: None
        self._may_extend = order.may_extend
        self._costs = CostBook(trial.recording)
        self._draws = Draws(trial.recording)
        self._graphs = Graphs(trial.recording)
        self._is_standing_by = False
        self._looked_at: set[Loop] = set()
        self._trial = trial
        self._devices = devices
        self._tracer = tracer
        self._ranks = ranks
        self._inputs = inputs
        self._call = ("", "")  # the latest one's name, and its place
        self._stepped: set[int] = set()  # optimizers, since the last step ended
        self._work_at_step = 0  # as that one did
        self._ordinals: dict[int, int] = {}
        self._has_read_numbers = False
        self._branches_checked_at = -1
        self.recorder.listener = self
        self.recorder.slices_backward = False
        tracer.on_new_line = self._on_new_line

    @property
    def may_steer(self) -> bool:
        return not (self.recorder.is_paused or self.recorder.is_in_model or self._is_standing_by)

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """While a generator makes a batch, since its own loops are no steps. A loader in it is still served."""
        before = self._is_standing_by
        self._is_standing_by = True
        try:
            yield
        finally:
            self._is_standing_by = before

    def is_users(self, code: CodeType) -> bool:
        return code.co_filename in self._tracer.sources or os.path.abspath(code.co_filename) in self._tracer.sources

    def is_left_alone(self, where: str) -> bool:
        """Whether that loop is known to run no model, or to be only a part of a forward pass."""
        course = self.recording.course
        loop = course.loops.get(where)
        return where in course.unrolled or bool(loop and not loop.works and len(loop.passes) >= _MOST_IDLE_PASSES)

    def own_loop(self, where: str, has_no_length: bool) -> Loop | None:
        """One that makes its own batches. None if it is left alone."""
        if self.is_left_alone(where):
            return None
        return self.recording.course.loops.setdefault(where, Loop(where, where, True, has_no_length))

    def set_worst_count(self, loop: Loop, count: int) -> None:
        if count != loop.worst_count:
            loop.worst_count = count
            loop.prove()

    def begin(self, loop: Loop, length: int | None) -> Pass:
        self.recorder.end_phase()  # what came after the last pass belongs to that one
        return self.book.begin(loop, length, self._read())

    def arrive(self, run: Pass, own_counts: Mapping[str, float] | None = None) -> None:
        """The program asks for the next item, so the turn of the one before is over."""
        with self._tracer.stopped():  # it would be called for each of the many functions in here
            self._arrive(run, own_counts)

    def _arrive(self, run: Pass, own_counts: Mapping[str, float] | None) -> None:
        loop = run.loop
        recording = self.recording
        if recording.work:
            self.clock.tick()
        if self.own_data and loop.is_range:
            self.own_data.end_turn(run)
        drawn = self._draws.end_turn(run)
        now = self._read()
        kept_bytes = now.kept_bytes - (run.level or now.kept_bytes)
        has_worked = self.book.arrive(run, now)
        if has_worked or not loop.is_range:
            self._end_turn(has_worked and not loop.inner)
        if has_worked:
            self._costs.may_replay = self.world_size == 1
            self._costs.close_turn(run, drawn, self._call[1], kept_bytes)
        if loop.works:
            self._look_around(run)
            self.foresight.look_ahead(run, own_counts or {})
        self.book.prove_news(self._ranks.exchange_news(recording.course.novelty.count))
        if recording.work:
            self._pass_turn()

    def choose_batch(self, run: Pass, may_shorten: bool = True) -> int:
        loop = run.loop
        self._prepare(run, [loop])
        choice = fast_forward.next_batch(self.recording, run, self.clock.spent)
        if not may_shorten:
            choice = choice._replace(cuts_pass=False, skipped=0)
        kind, cuts_pass, skipped = self._ranks.agree(run, choice.kind, choice.cuts_pass, choice.skipped)
        if cuts_pass:
            turns = f"{run.index + 2:,} of {run.length:,}" if run.length else f"{run.index + 2:,}"
            self._log(loop, "was cut", f"after {turns} turns of pass {run.number + 1}", choice.reason)
        elif skipped:
            self._log(loop, "was cut", f"from turn {run.index + 1:,} to {run.index + skipped + 2:,}", choice.reason)
        elif kind == SMALL and not loop.was_lightened and self.recording.request.size > SMALL_SIZE:
            self._log(loop, "got small batches", f"from turn {loop.turns + 1:,}", choice.reason)
        self._skip(run, skipped)
        self.book.serve_batch(run, kind, bool(cuts_pass), self.clock.seconds, skipped)
        self._name_phases(loop)
        return kind

    def hand_over(self, run: Pass, weight: int) -> None:
        """A loader's batch, once it has been fetched."""
        self._begin_turn(run, weight)

    def take_turn(self, run: Pass, own_counts: Mapping[str, float] | None = None) -> None:
        """Of a loop that makes its own batches. It moves the pass to the index that comes next."""
        loop = run.loop
        has_idled = run.index >= 0 and self.recording.work == run.work and (not run.works or loop.has_no_length)
        if self.recorder.is_paused or has_idled:
            run.index += not run.works
            return
        self.arrive(run, own_counts)
        index = run.index + 1
        if loop.works and not run.works:
            run.is_at_mark = not self.recording.request.scouts and stops.is_near(self.recording, run)
        if run.works:
            self._prepare(run, [loop, *fast_forward.driven_by(self.recording, loop)])
            choice = fast_forward.next_index(self.recording, run, self.clock.spent)
            (index,) = self._ranks.agree(run, choice.value)
            if index > run.index + 1:
                self._log(loop, "was cut", f"from turn {run.index + 1:,} to {index + 1:,}", choice.reason)
            self._skip(run, index - run.index - 1)
        self.book.serve_index(run, index, self.clock.seconds)
        self._name_phases(loop)
        if self.own_data:
            self.own_data.begin_turn(loop, run.kinds[-1])
        self._begin_turn(run, None)

    def leave(self, run: Pass) -> None:
        if self.own_data:
            self.own_data.end_turn(run)
        self.book.close(run)

    def settled_lines(self) -> set[Line]:
        return self.foresight.settled_lines(self._tracer)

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
        self._graphs.reached.clear()
        self.book.note_call(*self._call)
        self.clock.tick()
        self._pass_turn()

    def on_input(self, shape: torch.Size) -> None:
        name, where = self._call
        self.largest_inputs[name] = max(self.largest_inputs.get(name, 0), shape.numel())
        self._costs.note_input(shape.numel())
        request = self.recording.request
        self.has_rows_for_samples |= request.size in shape[:2]
        if name.startswith(WITHOUT_GRADIENTS) and request.eval_size in shape[:1] and request.eval_size != request.size:
            self.recording.evaluation_calls.add(name)
        self.book.note_input(name, where, tuple(shape))

    def on_output(self, output: object) -> None:
        self._graphs.see_output(output)

    def on_backward_end(self) -> None:
        self.book.note_graph(self._graphs.reached)

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        trained = sum(parameter.grad is not None for parameter in held_parameters([optimizer]))
        ordinal = self._ordinals.setdefault(id(optimizer), min(len(self._ordinals), _MOST_OPTIMIZERS))
        self.book.note_lasting_change(f"optimizer {ordinal}", trained)
        self.foresight.counters.include_optimizer(f"the steps of optimizer {ordinal}", optimizer)
        if id(optimizer) in self._stepped:  # in a loop that asks for nothing
            self._end_step()
        self._stepped.add(id(optimizer))

    def on_copy(self) -> None:
        self.book.note_lasting_change("a copy of a model", 1)

    def on_phase(self, kind: str, start_bytes: int, peak_bytes: int) -> None:
        self._costs.note_phase(kind, start_bytes, peak_bytes)
        if kind == Phase.LOADING:
            self.book.levels.note_pause(peak_bytes - start_bytes, peak_bytes)

    def _prepare(self, run: Pass, piling: list[Loop]) -> None:
        recording = self.recording
        self._set_pile_goals(piling)
        has_epochs = run.loop.is_range and fast_forward.has_epochs_in(recording, run)
        if not has_epochs and stops.is_due_to_close(recording, run):
            self.book.close_run(run)
        run.is_at_mark = not recording.request.scouts and not has_epochs and stops.is_near(recording, run)

    def _skip(self, run: Pass, turns: int) -> None:
        if not turns:
            return
        if self.recording.request.scouts and not self.clock.spent.has_overtime(stops.LANDMARK_SHARE):
            self.recording.course.lacked_time |= any(
                0 <= stop.distance < turns for stop in stops.landmarks(self.recording, run)
            )
        self.foresight.counters.advance(run.loop, turns)
        run.is_at_mark = False

    def _begin_turn(self, run: Pass, weight: int | None) -> None:
        self._costs.begin_turn(run, weight)
        if run.loop.works:
            self._draws.begin_turn(run, run.is_replaying and run.is_full, run.is_at_mark)

    def _has_waiting_branch(self) -> bool:
        sources = self._tracer.sources.values()
        foreseen = self.foresight.foreseen_lines(self._tracer)
        reach = Reach(sources, self._tracer.lines(), self.model_lines, foreseen, self.model_names)
        return reach.has_waiting_branch(self._tracer.lines(True, False))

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
            course.named_numbers = read_named_numbers(self._inputs())
        if loop not in self._looked_at:
            self._looked_at.add(loop)
            held = held_values(self._tracer.sources)
            self.model_names |= names_of_models(held)
            course.held_numbers |= {value for value in held.values() if type(value) is int and value > _LEAST_INTERVAL}
            self._draws.chance.include(held)
            self.foresight.counters.include(held)
            if self.own_data and loop.is_range and not loop.driver:
                self.own_data.find(run, held)
        elif self.own_data and run.index < 0:
            self.own_data.find_again(run, lambda: held_values(self._tracer.sources))
        if self._draws.has_untried_generators(loop):
            self._draws.try_luck(loop, self._has_waiting_branch())
        self._draws.seek_bound(loop)
        if fast_forward.is_past_usual_walk(loop) and self._branches_checked_at != loop.steps // _BRANCH_CHECK_STEPS:
            self._branches_checked_at = loop.steps // _BRANCH_CHECK_STEPS
            course.has_waiting_branch = self._has_waiting_branch()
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
            how = "built for the whole run" if goal == WHOLE_RUN else how
            self.recording.note_decision(f"the pile of {loop.where} is {how}", (loop.name, "pile"))
            self.book.levels.set_pile_goal(loop.current, goal)

    def _end_turn(self, has_worked: bool) -> None:
        has_optimizer = self.recording.request.scouts or self.recording.earlier.has_optimizer
        if self.recording.work == self._work_at_step:  # an optimizer has just ended it
            self._stepped.clear()
        if self._stepped or (has_worked and not has_optimizer):
            self._end_step()
        elif has_worked:
            self.book.end_micro_batch(self.recorder.position)
        self.recorder.begin_turn()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._work_at_step = self.recording.work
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
            self.book.note_line(place(source.file, line))

    def _log(self, loop: Loop, verb: str, details: str, reason: str) -> None:
        text = f"the loop at {loop.where} {verb} {details}, since {reason}"
        self.recording.note_decision(text, (loop.where, verb, reason))

"""What the program counts and tests, read as its lines run: where its loops end, and where they do something else."""

import math
import os
from collections.abc import Callable, Mapping
from types import FrameType

from batchfit._compat import dynamo
from batchfit.pacing import stops
from batchfit.pacing.fast_forward import has_epochs_in
from batchfit.programs.inside.conditions import Conditions
from batchfit.programs.inside.counters import Counters
from batchfit.programs.inside.frames import Place, outer_frames
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.tallies import is_number
from batchfit.programs.records import Line
from batchfit.programs.source_branches import Branches
from batchfit.programs.source_counters import Update
from batchfit.programs.source_lines import Source
from batchfit.programs.source_loops import Condition
from batchfit.recording.loops import Pass
from batchfit.recording.recording import Recording


class Foresight:
    """``see_line`` is called before each line that counts or tests, and ``look_ahead`` between a loop's turns."""

    def __init__(self, recording: Recording) -> None:
        self.counters = Counters()
        self.counts_in_data = False
        self._conditions = Conditions(recording.course, recording.request.scouts)
        self._recording = recording
        self._texts: dict[str, str] = {}  # of what the program adds to, by its name as a count
        self._moving: set[str] = set()  # of those, the ones that have had a rate in some loop

    def see_line(self, frame: FrameType, source: Source, line: int) -> None:
        if not self._recording.work and not any(not run.loop.is_range for run in self._recording.course.open_passes()):
            return
        if self._recording.compilations and dynamo.is_in_compiled_code():
            return
        file = os.path.basename(source.file)
        for update in source.updates.get(line, ()):
            name = _name_of(update, frame, file)
            if not update.rule:
                self._texts[name] = update.text
            self.counters.note(name, update, frame)
        for condition in source.conditions_by_line.get(line, ()):
            self._conditions.watch(condition, f"{file}:{line}", frame)

    def see_update_in_data(self, frame: FrameType, source: Source, line: int) -> None:
        """Of a dataset, a sampler or a collate function. Only what outlasts the call can be a schedule's count."""
        for update in source.updates[line]:
            home = Place.of(update.variable, frame)
            if home and not home.frame and is_number(home.peek()):
                self.counters.note(_name_of(update, frame, os.path.basename(source.file)), update, frame)
                self.counts_in_data = True

    def look_ahead(self, run: Pass, own_counts: Mapping[str, float]) -> None:
        """``own_counts`` are those that only the loop's stand-in knows, such as a range's value."""
        loop = run.loop
        self._conditions.next_turn()
        if loop.driver or loop.leader:  # the other loop decides for both
            self.counters.leave_to_other_loop(loop)
            loop.targets = []
            return
        if loop.trains and not loop.is_range and run.levels.turns <= 1 + loop.lag:
            self.counters.find_trainers(outer_frames())
        for name, every, count in self.counters.trainers_intervals() if loop.trains else ():
            self._conditions.watch_interval(name, every, count)
        self.counters.read(run, {**self._conditions.operands, **own_counts})
        self._moving.update(self._texts[name] for name in loop.counts if name in self._texts)
        self._conditions.event_counts = set(self._texts.values()) - self._moving
        loop.is_being_read |= self._conditions.awaits_aftermath and not has_epochs_in(self._recording, run)
        is_closing = stops.is_closing(self._recording, run)
        tested = self._conditions.targets(run, self.counters.fell_behind, is_closing)
        loop.targets = [*tested, *self.counters.trainers_ends()]
        if loop.is_range and loop.has_no_length:
            ends = [
                loop.turns_until(target) for one in (loop, *loop.inner) for target in one.targets if target.ends_loop
            ]
            if (end := min((end for end in ends if end > 0), default=math.inf)) < math.inf:
                run.length = run.levels.length = run.index + 1 + math.ceil(end - 1e-6)

    def settled_lines(self, tracer: LineTracer) -> set[Line]:
        """The branches that the real run does not take."""
        early = tracer.lines(None) - tracer.lines(True, False)
        return self._lines(tracer, early, self._never_is)

    def foreseen_lines(self, tracer: LineTracer) -> set[Line]:
        """The branches that no walk brings nearer: a jump leads there, or nothing does."""
        return self._lines(tracer, set(), lambda condition, _: self._is_foreseen(condition))

    def _lines(self, tracer: LineTracer, early: set[Line], never_is: Callable[[Condition, bool], bool]) -> set[Line]:
        def is_known(condition: Condition) -> bool:
            return self._is_foreseen(condition) or never_is(condition, True) or never_is(condition, False)

        found = set()
        in_steps = tracer.lines(True, False)
        for file, source in tracer.sources.items():
            ran, own_early = ({line for name, line in lines if name == file} for lines in (in_steps, early))
            found |= {(file, line) for line in Branches(source, ran, own_early, is_known).settled_lines(never_is)}
        return found

    def _never_is(self, condition: Condition, outcome: bool) -> bool:
        return self._conditions.never_is(condition, outcome, self.counters.fell_behind)

    def _is_foreseen(self, condition: Condition) -> bool:
        return self._conditions.is_foreseen(condition, self.counters.fell_behind)


def _name_of(update: Update, frame: FrameType, file: str) -> str:
    scope = "" if frame.f_code.co_name == "<module>" else f" in {frame.f_code.co_name}"
    return f"{update.text}{scope} of {file}"

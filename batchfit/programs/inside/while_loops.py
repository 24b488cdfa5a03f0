"""``while`` loops, whose turns are told by their header's line. A jump moves their counters, and nothing else."""

from dataclasses import dataclass
from types import FrameType

from batchfit.programs.inside.steering import Steering
from batchfit.programs.source_lines import Source
from batchfit.recording.loops import Pass
from batchfit.report.text import place


@dataclass
class _Open:
    first_line: int
    last_line: int
    run: Pass


class WhileLoops:
    def __init__(self, steering: Steering) -> None:
        self.frames: dict[FrameType, list[_Open]] = {}  # those that are in one, whose every line must be seen
        self._steering = steering

    def see_line(self, frame: FrameType, source: Source, line: int) -> None:
        steering = self._steering
        loops = self.frames.get(frame, [])
        while loops and not loops[-1].first_line <= line <= loops[-1].last_line:
            self._end(loops.pop().run)
        if line in source.while_loops and steering.may_steer:
            if not loops or loops[-1].first_line != line:
                if not (loop := steering.own_loop(place(source.file, line), has_no_length=True)):
                    return
                loops.append(_Open(line, source.while_loops[line], steering.begin(loop, None)))
            steering.take_turn(loops[-1].run)
        if loops:
            self.frames[frame] = loops
        else:
            self.frames.pop(frame, None)

    def leave(self, frame: FrameType) -> None:
        for one in reversed(self.frames.pop(frame, [])):
            self._end(one.run)

    def _end(self, run: Pass) -> None:
        if run.works and self._steering.recording.work != run.work:
            self._steering.arrive(run)
        self._steering.leave(run)

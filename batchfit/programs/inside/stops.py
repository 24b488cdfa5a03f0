"""Tell a program that protection has stopped after its work from one that it has stopped halfway."""

import inspect
import os
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from batchfit.core.requests import Failure
from batchfit.programs.endings import is_past_work, may_use_device_after
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.records import Line
from batchfit.protection.obstacles import stopped_write, told_by
from batchfit.protection.view import View
from batchfit.report.text import place


class Stop(NamedTuple):
    place: str
    leaves_work_unseen: bool


class Stops:
    def __init__(self, view: View, tracer: LineTracer) -> None:
        self._view = view
        self._sources = tracer.sources
        self._worked: list[Line] = []  # the whole stack, at the latest call of a model
        self._worked_at = 0.0

    def note_work(self) -> None:
        self._worked = _lines(traceback.walk_stack(inspect.currentframe()))[::-1]
        self._worked_at = time.time()

    def past_work(self, error: BaseException, failure: Failure) -> Stop | None:
        """None unless something that was held back is the likely cause, and the last loop is over."""
        stopped = self._users(_lines(traceback.walk_tb(error.__traceback__)))
        if not is_past_work(self._sources, self._users(self._worked), stopped):
            return None
        output = Path(self._view.spec.folder, "output").read_text(errors="replace")
        if path := stopped_write(told_by(failure, output), self._view):
            self._view.note(path)
        elif not any(note.remedy and note.at >= self._worked_at for note in self._view.notes()):
            return None
        return Stop(place(*stopped[-1]), may_use_device_after(self._sources, stopped))

    def _users(self, lines: list[Line]) -> list[Line]:
        absolute = ((file if file.startswith("<") else os.path.abspath(file), line) for file, line in lines)
        return [line for line in absolute if line[0] in self._sources]


def _lines(frames: Iterable[tuple[FrameType, int]]) -> list[Line]:
    return [(frame.f_code.co_filename, line) for frame, line in frames]

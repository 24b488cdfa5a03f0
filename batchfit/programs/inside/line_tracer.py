"""Which lines of the user's own files run, and which errors pass through them."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

from batchfit.core.users_code import UsersCode
from batchfit.programs.records import Line
from batchfit.programs.source_lines import Source


class LineTracer:
    """Other files are not traced by line, so they cost one call for each function."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.sources: dict[str, Source] = {}
        self.on_new_line: Callable[[Source, int], None] = lambda source, line: None
        self._on_loop_line: Callable[[FrameType, Source, int], None] = lambda frame, source, line: None
        self._on_return: Callable[[FrameType], None] = lambda frame: None
        self._followed: Container[FrameType] = ()
        self._put_back: list[Callable[[], object]] = []
        self._on_error = on_error
        self._tracers: dict[str, Any] = {}
        self._seen_in: dict[object, set[Line]] = defaultdict(set)
        self._seen = self._seen_in[None]
        self._users_code = UsersCode()

    def start(self) -> None:
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(None)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(before)

    def set_stage(self, stage: object) -> None:
        """A line is new once in each stage."""
        self._seen = self._seen_in[stage]

    def lines(self, *stages: object) -> set[Line]:
        return set().union(*(self._seen_in[stage] for stage in stages or list(self._seen_in)))

    def watch_errors(self, frame: FrameType) -> None:
        """For a library's frame that runs a model, and may catch its errors."""
        if frame.f_trace is None:
            frame.f_trace = self._on_library_event
            frame.f_trace_lines = False

    def watch_loops(
        self,
        on_line: Callable[[FrameType, Source, int], None],
        on_return: Callable[[FrameType], None],
        followed: Container[FrameType],
        put_back: list[Callable[[], object]],
    ) -> None:
        """``on_line`` gets the lines that drive loops, and every line of the ``followed`` frames.

        What it adds to ``put_back`` is called at the next event.
        """
        self._on_loop_line = on_line
        self._on_return = on_return
        self._followed = followed
        self._put_back = put_back

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        try:
            return self._tracers[frame.f_code.co_filename]
        except KeyError:
            file = frame.f_code.co_filename
            has_source = not file.startswith("<") or file.startswith("<ipython")
            if has_source:
                self._users_code.note_run(file)
            self._tracers[file] = self._tracer_for(file) if has_source and self._users_code.holds(file) else None
            return self._tracers[file]

    def _tracer_for(self, name: str) -> Callable[..., object]:
        file = name if name.startswith("<") else os.path.abspath(name)
        source = self.sources[file] = Source(file)

        def on_event(frame: FrameType, event: str, argument: Any) -> object:
            while self._put_back:
                self._put_back.pop()()
            if event == "line":
                if (line := (file, frame.f_lineno)) not in self._seen:
                    self._seen.add(line)
                    self.on_new_line(source, line[1])
                if line[1] in source.loop_lines or frame in self._followed:
                    self._on_loop_line(frame, source, line[1])
            elif event == "return":
                self._on_return(frame)
            elif event == "exception":
                self._on_error(argument[1])
            return on_event

        return on_event

    def _on_library_event(self, frame: FrameType, event: str, argument: Any) -> object:
        if event == "exception":
            self._on_error(argument[1])
        return self._on_library_event

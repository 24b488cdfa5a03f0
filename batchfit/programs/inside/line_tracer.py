"""Which lines of the user's own files run, and which errors pass through them."""

import contextlib
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from types import FrameType, ModuleType
from typing import Any

from batchfit.core.collecting import without_collecting
from batchfit.core.import_hook import Execute, ImportHook
from batchfit.core.users_code import UsersCode
from batchfit.programs.records import Line
from batchfit.programs.source_lines import Source
from batchfit.runners.process.large_libraries import is_safe_to_import


class _LargeLibraries:
    def __contains__(self, name: object) -> bool:
        return sys.gettrace() is not None and name != "torch" and is_safe_to_import(str(name))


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
        self._library_files: set[str] = set()
        self._seen_in: dict[object, set[Line]] = defaultdict(set)
        self._seen = self._seen_in[None]
        self._users_code = UsersCode()

    def spare_imports(self) -> None:
        """Tracing would double the time that the large libraries take to load."""
        sys.meta_path.insert(0, ImportHook(_LargeLibraries(), self._import_untraced))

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

    @contextlib.contextmanager
    def only_updates(self, on_update: Callable[[FrameType, Source, int], None]) -> Iterator[None]:
        """In place of all else. These lines do not count as having run."""

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            if self._on_call(frame, event, argument) is None:
                return None
            source = self.sources[_full_name(frame.f_code.co_filename)]

            def on_event(frame: FrameType, event: str, argument: object) -> Any:
                if event == "line" and frame.f_lineno in source.updates:
                    on_update(frame, source, frame.f_lineno)
                return on_event

            return on_event

        with self.stopped():
            sys.settrace(on_call)
            yield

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

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        module_file = frame.f_globals.get("__file__")
        if type(module_file) is str and module_file in self._library_files:  # reading ``f_code`` is audited, and slow
            return None
        file = frame.f_code.co_filename
        if file not in self._tracers:
            self._tracers[file] = self._tracer_for(file) if self._is_users(file) else None
        if self._tracers[file] is None and module_file == file:
            self._library_files.add(file)
        return self._tracers[file]

    def _is_users(self, file: str) -> bool:
        if file.startswith("<") and not file.startswith("<ipython"):
            return False
        self._users_code.note_run(file)
        return self._users_code.holds(file)

    def _import_untraced(self, execute: Execute, module: ModuleType) -> None:
        if self._is_users(getattr(module, "__file__", None) or "<none>"):
            return execute(module)
        with self.stopped(), without_collecting():
            execute(module)

    def _tracer_for(self, name: str) -> Callable[..., object]:
        file = _full_name(name)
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
            elif event == "return" and not _yields_number(frame, argument):
                self._on_return(frame)
            elif event == "exception":
                self._on_error(argument[1])
            return on_event

        return on_event

    def _on_library_event(self, frame: FrameType, event: str, argument: Any) -> object:
        if event == "exception":
            self._on_error(argument[1])
        return self._on_library_event


def _full_name(file: str) -> str:
    return file if file.startswith("<") else os.path.abspath(file)


def _yields_number(frame: FrameType, value: object) -> bool:
    """Such a generator is a schedule, whose counts must move on with the loop's while it waits."""
    return type(value) in (int, float, bool) and bool(frame.f_code.co_flags & inspect.CO_GENERATOR)

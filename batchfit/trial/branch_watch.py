"""Note which instructions of the user's code run, and where they read a tensor's value."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from batchfit.core.users_code import is_users_file
from batchfit.trial.branches import FunctionRun

_CONVERSIONS = ("__bool__", "__float__", "__index__", "__int__")
_MOST_INSTRUCTIONS = 1_000_000  # about a second's worth; a loop in Python has shown its branches by then


class BranchWatch:
    def __init__(self) -> None:
        self.functions: dict[int, FunctionRun] = {}  # by the id of the code, which is slow to hash
        self._instructions = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name in _CONVERSIONS:
                if name in vars(torch.Tensor):
                    undo.callback(setattr, torch.Tensor, name, vars(torch.Tensor)[name])
                else:
                    undo.callback(delattr, torch.Tensor, name)
                setattr(torch.Tensor, name, self._noting(getattr(torch.Tensor, name)))
            if frame := inspect.currentframe():
                frame.f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked beforehand
            del frame
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if frame.f_back and (caller := self.functions.get(id(frame.f_back.f_code))) and code.co_filename != __file__:
            caller.calls.add(frame.f_back.f_lasti)
        # Code that a library generates, as dataclasses do, has "<string>" for a file, and belongs to no script.
        is_generated = code.co_filename.startswith("<") and frame.f_globals.get("__name__") != "__main__"
        if is_generated or not is_users_file(code.co_filename) or self._instructions > _MOST_INSTRUCTIONS:
            return None
        ran = self.functions.setdefault(id(code), FunctionRun(code, frame.f_globals)).ran

        def on_event(frame: FrameType, event: str, _: object) -> Any:
            if event == "opcode":
                ran.add(frame.f_lasti)
                self._instructions += 1
                if self._instructions > _MOST_INSTRUCTIONS:
                    frame.f_trace_opcodes = False
            return on_event

        frame.f_trace = on_event
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True
        return on_event

    def _noting(self, convert: Callable[[torch.Tensor], object]) -> Callable[[torch.Tensor], object]:
        @functools.wraps(convert)
        def note_and_convert(tensor: torch.Tensor) -> object:
            caller = getattr(inspect.currentframe(), "f_back", None)
            if caller and (function := self.functions.get(id(caller.f_code))):
                function.reads.add(caller.f_lasti)
            return convert(tensor)

        return note_and_convert

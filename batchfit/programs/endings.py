"""Where a program stood when protection stopped it: in the middle of its work, or past it."""

import ast
import re
from collections.abc import Mapping, Sequence

from batchfit.programs.records import Line
from batchfit.programs.source_lines import SCOPES, Source, may_take_memory

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_ONLY_TIDIES_UP = re.compile(
    r"exit|close|finish|end_run|barrier|destroy_process_group|open|dumps?|save|write_text|remove|rename|rmtree|log"
)


def is_past_work(sources: Mapping[str, Source], worked: Sequence[Line], stopped: Sequence[Line]) -> bool:
    """Both are stacks of the user's frames, the outermost first: at the last call of a model, and now."""
    for (file, work_line), (stop_file, stop_line) in zip(worked, stopped, strict=False):
        loops = (one for one in sources[file].statements if isinstance(one, _LOOPS))
        if file != stop_file or any(_holds(loop, work_line) and _holds(loop, stop_line) for loop in loops):
            return False
        if work_line != stop_line:
            # In two functions, they are two hooks of a trainer, whose loop may well go on.
            return _scope_at(sources[file], work_line) is _scope_at(sources[file], stop_line)
    return False


def may_use_device_after(sources: Mapping[str, Source], stopped: Sequence[Line]) -> bool:
    for file, line in stopped:
        source = sources[file]
        scope = _scope_at(source, line)
        later = (one for one in source.statements if one.lineno > line and _scope_at(source, one.lineno) is scope)
        if any(may_take_memory(statement, _ONLY_TIDIES_UP) for statement in later):
            return True
    return False


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _scope_at(source: Source, line: int) -> ast.stmt | None:
    scopes = (one for one in source.statements if isinstance(one, SCOPES) and _holds(one, line))
    return max(scopes, key=lambda scope: scope.lineno, default=None)

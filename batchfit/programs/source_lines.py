"""What the user's source says about its lines: which are loops to skip through, and which could take memory."""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from types import CodeType

from batchfit.programs.source_counters import Update, updates_by_line
from batchfit.programs.source_loops import Condition, conditions_in, is_split, iterated_by

TAKES_NO_MEMORY = re.compile(
    r"print|len|int|float|str|min|max|round|format|item|time|perf_counter|flush|write|info|debug|warning|"
    r"set_description|set_postfix|add_scalar|join|makedirs|mkdir|isinstance"
)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


class Source:
    def __init__(self, file: str) -> None:
        self.file = file
        self.text = "".join(linecache.getlines(file))
        try:
            self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError):  # a notebook's cell with magics
            self.tree = ast.Module([], [])
        self.statements = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]
        self.eventful_lines = {line for one in self.statements if may_take_memory(one) for line in _own_lines(one)}

    @cached_property
    def iterated(self) -> dict[int, list[ast.expr]]:
        """What ``for`` loops go through, by the line on which it is named."""
        found: dict[int, list[ast.expr]] = defaultdict(list)
        assignments = [one for one in self.statements if isinstance(one, ast.Assign)]
        loops = (one for one in self.statements if isinstance(one, ast.For))
        nodes = [node for loop in loops for node in iterated_by(loop, assignments)]
        # Most comprehensions build a list whose length matters. One over a tensor's parts goes through batches.
        inline = (node.iter for node in ast.walk(self.tree) if isinstance(node, ast.comprehension))
        nodes += filter(is_split, inline)
        for node in dict.fromkeys(nodes):
            found[node.lineno].append(node)
        return dict(found)

    @cached_property
    def next_calls(self) -> set[int]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return {call.lineno for call in calls if isinstance(call.func, ast.Name) and call.func.id == "next"}

    @cached_property
    def while_loops(self) -> dict[int, int]:
        """Each one's last line, by its first. One that yields belongs to the data of another loop."""
        loops = (one for one in self.statements if isinstance(one, ast.While) and not _yields(one))
        return {loop.lineno: loop.body[-1].end_lineno or loop.lineno for loop in loops}

    @cached_property
    def updates(self) -> dict[int, list[Update]]:
        return updates_by_line(self.tree)

    @cached_property
    def conditions(self) -> dict[ast.expr, Condition]:
        return {
            node: found for one in self.statements for node, found in conditions_in(one, [*_own_nodes(one)]).items()
        }

    @cached_property
    def conditions_by_line(self) -> dict[int, list[Condition]]:
        found: dict[int, list[Condition]] = defaultdict(list)
        for node, condition in self.conditions.items():
            found[node.lineno].append(condition)
        return dict(found)

    @cached_property
    def loop_lines(self) -> frozenset[int]:
        return frozenset([*self.iterated, *self.next_calls, *self.while_loops, *self.updates, *self.conditions_by_line])

    def constants(self) -> list[object]:
        return [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]


@cache  # it parses the file, and is asked each time that a loop begins
def never_returns(code: CodeType) -> bool:
    """Whether that generator's function ends in a ``while True`` with no way out."""
    functions = (one for one in Source(code.co_filename).statements if isinstance(one, ast.FunctionDef))
    for function in (one for one in functions if one.name == code.co_name and one.lineno >= code.co_firstlineno):
        last = function.body[-1]
        is_unbounded = isinstance(last, ast.While) and isinstance(last.test, ast.Constant)
        is_unbounded |= (
            isinstance(last, ast.For) and isinstance(last.iter, ast.Call) and name_of(last.iter) in ("count", "cycle")
        )
        inner = (node for node in ast.walk(last) if isinstance(node, (ast.For, ast.While)) and node is not last)
        theirs = {node for loop in inner for node in ast.walk(loop) if isinstance(node, ast.Break)}
        exits = {node for node in ast.walk(last) if isinstance(node, (ast.Break, ast.Return))}
        return is_unbounded and exits <= theirs
    return False


def _yields(statement: ast.stmt) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(statement))


def blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Not the handlers of errors, which a good run never enters."""
    yield from filter(None, (getattr(statement, name, None) for name in ("body", "orelse", "finalbody")))
    yield from (case.body for case in getattr(statement, "cases", ()))


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Without the statements nested in it."""
    for name, value in ast.iter_fields(statement):
        for part in value if isinstance(value, list) else [value]:
            if name not in _BLOCKS and isinstance(part, ast.AST):
                yield from ast.walk(part)


def own_calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in _own_nodes(statement) if isinstance(node, ast.Call))


def _own_lines(statement: ast.stmt) -> set[int]:
    return {statement.lineno, *(call.lineno for call in own_calls(statement))}


def may_take_memory(statement: ast.stmt, harmless: re.Pattern[str] = TAKES_NO_MEMORY) -> bool:
    """``harmless`` names further calls that do not."""
    names = map(name_of, own_calls(statement))
    has_call = any(not TAKES_NO_MEMORY.fullmatch(name) and not harmless.fullmatch(name) for name in names)
    return has_call or any(isinstance(node, ast.MatMult) for node in _own_nodes(statement))


def name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_plain_callee(call: ast.Call) -> bool:
    """As a model is called."""
    is_attribute = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) == "self"
    return (isinstance(call.func, ast.Name) or is_attribute) and not TAKES_NO_MEMORY.fullmatch(name_of(call))

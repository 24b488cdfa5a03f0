"""Which of a model's inputs follow the time that has passed.

A jump moves the program's counts, and not its clock. Moving that too would set off its deadlines, which end the run
before its last stage. So what follows the clock is only found, in the source, and said.
"""

import ast
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from batchfit.programs.source_lines import Source, is_plain_callee, name_of, own_calls

_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "default_timer", "now", "utcnow"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_Variable = tuple[ast.AST | None, str]  # its function, if it is a local one, and its text


class _Flow(NamedTuple):
    targets: set[_Variable]
    values: list[ast.expr]  # its own, and then the tests that decide whether it happens
    function: ast.AST | None


def lines_that_follow_the_clock(
    source: Source, model_lines: Collection[int], model_names: Collection[str]
) -> list[int]:
    statements = list(_statements(source.tree, None, []))
    flows = list(filter(None, itertools.starmap(_flow_of, statements)))
    # A reading alone may be a seed or a run's name. Only a difference or a comparison says how much time has passed.
    readings = {target for flow in flows if _is_clock(flow.values[0]) for target in flow.targets}
    following: set[_Variable] = set()

    def follows(value: ast.expr, function: ast.AST | None) -> bool:
        for node in ast.walk(value):
            if _variable(node, function) in following:
                return True
            if isinstance(node, ast.Compare) or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)):
                operands = ast.iter_child_nodes(node)
                if any(_is_clock(one) or _variable(one, function) in readings for one in operands):
                    return True
        return False

    def news() -> set[_Variable]:
        reached = (flow for flow in flows if any(follows(value, flow.function) for value in flow.values))
        return {target for flow in reached for target in flow.targets} - following

    while found := news():
        following |= found
    lines = set()
    for statement, function, _ in statements:
        calls = [call for call in own_calls(statement) if call.lineno in model_lines and is_plain_callee(call)]
        # A line that calls a model may also log the time.
        for call in [call for call in calls if name_of(call) in model_names] or calls:
            if any(follows(value, function) for value in (*call.args, *(one.value for one in call.keywords))):
                lines.add(call.lineno)
    return sorted(lines)


def _statements(
    owner: ast.AST, function: ast.AST | None, tests: list[ast.expr]
) -> Iterator[tuple[ast.stmt, ast.AST | None, list[ast.expr]]]:
    """Each with its function, and the tests of the branches that it is in."""
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt):
            yield node, function, tests
        if isinstance(node, _FUNCTIONS):
            yield from _statements(node, node, [])
        elif not isinstance(node, ast.expr):
            yield from _statements(node, function, [*tests, node.test] if isinstance(node, ast.If) else tests)


def _flow_of(statement: ast.stmt, function: ast.AST | None, tests: list[ast.expr]) -> _Flow | None:
    if isinstance(statement, ast.Return) and statement.value and isinstance(function, _FUNCTIONS):
        return _Flow({(None, f"{function.name}()")}, [statement.value, *tests], function)
    if not (isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and statement.value):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    variables = (_variable(part.value if isinstance(part, ast.Subscript) else part, function) for part in parts)
    return _Flow(set(filter(None, variables)), [statement.value, *tests], function)


def _variable(node: ast.AST, function: ast.AST | None) -> _Variable | None:
    if isinstance(node, ast.Name):
        return function, node.id
    if isinstance(node, ast.Attribute):
        return None, ast.unparse(node)
    return (None, f"{name_of(node)}()") if isinstance(node, ast.Call) else None


def _is_clock(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and name_of(node) in _CLOCKS and not node.args

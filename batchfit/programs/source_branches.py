"""Which branches of the user's source the real run does not take, if a trial has not."""

import ast
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from batchfit.programs.source_lines import Source, blocks_of, name_of
from batchfit.programs.source_loops import Condition, conjuncts, variable_of

_LEAVING = (ast.Return, ast.Continue, ast.Break, ast.Raise)


@dataclass
class _Side:
    """One way that a test can go."""

    test: ast.expr
    body: list[ast.stmt]
    is_ruled_out: bool


@dataclass
class Branches:
    """A test's operands may never have changed, and still be flags that something unforeseen will set."""

    source: Source
    ran: Container[int]  # the lines that ran from the first step on
    early: Container[int]  # the lines that ran only before the first step
    is_known: Callable[[Condition], bool]  # whether the trial has seen all that it comes to in the real run

    def settled_lines(self, never_is: Callable[[Condition, bool], bool]) -> Iterator[int]:
        """Where they begin."""
        sides = list(self._sides(never_is))
        waiting = (side for side in sides if side.test.lineno in self.ran and not self._has_run(side))
        may_change = {name for side in waiting if not side.is_ruled_out for name in _assigned_in(side.body)}
        flags = set(self._unforeseen_flags())
        for side in sides:
            tested = {name for node in ast.walk(side.test) if (name := _last_name(node))}
            is_steady = not (tested & may_change or flags.intersection(_flags_in(side.test)))
            if side.test.lineno in self.early or (side.is_ruled_out and is_steady):
                yield side.body[0].lineno

    def _has_run(self, side: _Side) -> bool:
        """For certain, which it is not where it shares its test's line."""
        return side.body[0].lineno in self.ran and side.body[0].lineno != side.test.end_lineno

    def _sides(self, never_is: Callable[[Condition, bool], bool]) -> Iterator[_Side]:
        conditions = self.source.conditions

        def is_ruled_out(node: ast.expr, outcome: bool) -> bool:
            return node in conditions and never_is(conditions[node], outcome)

        for block in (block for owner in (self.source.tree, *self.source.statements) for block in blocks_of(owner)):
            for index, node in enumerate(block):
                if not isinstance(node, ast.If):
                    continue
                test = node.test
                is_early = test.lineno in self.early
                never_holds = is_early or any(is_ruled_out(part, True) for part in (test, *conjuncts(test)))
                yield _Side(test, node.body, never_holds)
                after = block[index + 1 :] if isinstance(node.body[-1], _LEAVING) else []
                for body in filter(None, (node.orelse, after)):
                    yield _Side(test, body, is_early or is_ruled_out(test, False))

    def _unforeseen_flags(self) -> Iterator[str]:
        """Those that the steps work out from a tensor's value, the time or an iterator."""
        conditions = self.source.conditions
        for name, value in _given_values(self.source):
            if value.lineno not in self.ran:
                continue
            for node in ast.walk(value):
                is_known = node in conditions and self.is_known(conditions[node])
                is_drawn = isinstance(node, ast.Call) and name_of(node) == "next"
                if is_drawn or (isinstance(node, ast.Compare) and not is_known):
                    yield name


def _given_values(source: Source) -> Iterator[tuple[str, ast.expr]]:
    """To a variable, or to a parameter of one of the source's functions."""
    functions = {node.name: node for node in source.statements if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Assign) and (name := _last_name(node.targets[0])):
            yield name, node.value
        elif isinstance(node, ast.Call) and (function := functions.get(name_of(node))):
            parameters = [one.arg for one in function.args.args[isinstance(node.func, ast.Attribute) :]]
            yield from zip(parameters, node.args, strict=False)
            yield from ((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)


def _assigned_in(body: list[ast.stmt]) -> Iterator[str]:
    """Only constants, as a stage's number or a flag is."""
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, (ast.Assign, ast.AugAssign)) and isinstance(node.value, ast.Constant):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from filter(None, map(_last_name, targets))


def _flags_in(test: ast.expr) -> Iterator[str]:
    if isinstance(test, ast.BoolOp):
        yield from (name for part in test.values for name in _flags_in(part))
    elif isinstance(test, ast.UnaryOp):
        yield from _flags_in(test.operand)
    elif name := _last_name(test):
        yield name


def _last_name(node: ast.AST) -> str | None:
    variable = variable_of(node) if isinstance(node, ast.expr) else None
    return variable.key if variable and isinstance(variable.key, str) else None

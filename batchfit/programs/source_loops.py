"""What in the user's source drives a loop: what it goes through, and what it tests."""

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

_WRAPPERS = ("enumerate", "reversed", "tqdm", "track", "zip")
_ARITHMETIC = ("min", "max", "abs", "int", "float", "round", "bool")
_READERS = ("len", "isinstance", "hasattr", "getattr", "callable")
_PURE_NODES = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.Tuple, ast.List, ast.Set)


@dataclass(frozen=True, eq=False)
class Variable:
    """A name, an attribute or an item with a fixed key."""

    text: str
    owner: CodeType | None  # gives the object that has it; None for a name
    key: Any  # a name, or a position
    is_item: bool = False


@dataclass(frozen=True, eq=False)
class Condition:
    """An expression with no effects, as a function of the values that it reads, so that it can be tried on others."""

    operands: tuple[str, ...]
    read: CodeType  # gives their values
    holds: Callable[..., Any]
    numbers: tuple[int, ...]  # that are written in it
    ends_loop_if: bool | None

    def outcome(self, values: Sequence[object]) -> bool | None:
        with contextlib.suppress(Exception):  # a division by zero, say, which the program guards against
            return bool(self.holds(*values))
        return None


def variable_of(node: ast.expr) -> Variable | None:
    if isinstance(node, ast.Name):
        return Variable(node.id, None, node.id)
    if not (_is_position(node) or _is_lookup(node)):
        return None
    assert isinstance(node, (ast.Attribute, ast.Subscript))
    key = node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice)
    return Variable(ast.unparse(node), _compiled(ast.unparse(node.value)), key, isinstance(node, ast.Subscript))


def iterated_by(loop: ast.For, statements: Sequence[ast.stmt]) -> Iterator[ast.expr]:
    """The wrappers and the iterable in its header, and those behind a name, as in ``bar = tqdm(range(steps))``."""
    header = list(_unwrapped(loop.iter))
    yield from header
    name = ast.unparse(header[-1])
    for statement in statements:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            *wrappers, inner = _unwrapped(statement.value)
            if wrappers or (isinstance(inner, ast.Call) and ast.unparse(inner.func) in ("range", "trange")):
                yield from (*wrappers, inner)


def is_split(node: ast.expr) -> bool:
    """A call of that method, with no other inside it."""
    if not (isinstance(node, ast.Call) and _names_split(node.func)):
        return False
    return sum(map(_names_split, ast.walk(node))) == 1


def _names_split(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "split"


def conjuncts(test: ast.expr) -> list[ast.expr]:
    return list(test.values) if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def conditions_in(statement: ast.stmt, own_nodes: Sequence[ast.AST]) -> dict[ast.expr, Condition]:
    """Its test, that test's parts, and each comparison, as far as they have no effects."""
    tests = [node.test for node in (statement, *own_nodes) if isinstance(node, (ast.If, ast.While, ast.IfExp))]
    parts = [part for test in tests for part in conjuncts(test)]
    comparisons = [] if isinstance(statement, ast.Assert) else [n for n in own_nodes if isinstance(n, ast.Compare)]
    found = {}
    for node in dict.fromkeys([*tests, *parts, *comparisons]):
        if condition := condition_of(node, _ending_outcome(statement, node)):
            found[node] = condition
    return found


def _ending_outcome(statement: ast.stmt, node: ast.expr) -> bool | None:
    if isinstance(statement, ast.While) and node in (statement.test, *conjuncts(statement.test)):
        return False
    is_test = isinstance(statement, ast.If) and node is statement.test
    return True if is_test and isinstance(statement.body[-1], ast.Break) else None  # type: ignore[attr-defined]


class _HasEffects(Exception):
    pass


def condition_of(node: ast.expr, ends_loop_if: bool | None) -> Condition | None:
    operands: dict[str, str] = {}

    def with_parameters(part: ast.AST) -> ast.AST:
        if _is_operand(part):
            return ast.Name(operands.setdefault(ast.unparse(part), f"x{len(operands)}"))
        if isinstance(part, ast.Call) and ast.unparse(part.func) in _ARITHMETIC and not part.keywords:
            return ast.Call(part.func, [with_parameters(one) for one in part.args], [])  # type: ignore[misc]
        if not isinstance(part, _PURE_NODES):
            raise _HasEffects
        return type(part)(**{name: replaced(value) for name, value in ast.iter_fields(part)})

    def replaced(value: object) -> Any:
        if isinstance(value, list):
            return [replaced(item) for item in value]
        return with_parameters(value) if isinstance(value, ast.expr) else value

    try:
        body = ast.unparse(with_parameters(node))
    except _HasEffects:
        return None
    if not operands:
        return None
    numbers = (one.value for one in ast.walk(node) if isinstance(one, ast.Constant))
    return Condition(
        tuple(operands),
        _compiled(f"({', '.join(operands)},)"),
        eval(_compiled(f"lambda {', '.join(operands.values())}: {body}"), {}),
        tuple(number for number in numbers if type(number) is int),
        ends_loop_if,
    )


def _is_operand(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        arguments = [part for one in node.args for part in (one.elts if isinstance(one, ast.Tuple) else [one])]
        is_plain = all(_is_lookup(one) or isinstance(one, ast.Constant) for one in arguments)
        return ast.unparse(node.func) in _READERS and is_plain and not node.keywords
    if isinstance(node, ast.Compare):  # whether a tensor is None says nothing of its values
        is_identity = all(isinstance(operator, (ast.Is, ast.IsNot)) for operator in node.ops)
        return is_identity and _is_lookup(node.left) and all(isinstance(c, ast.Constant) for c in node.comparators)
    return _is_lookup(node)


def _is_lookup(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        is_extent = type(key) is int and isinstance(node.value, ast.Attribute) and node.value.attr == "shape"
        if isinstance(key, str):
            return _is_lookup(node.value) or _is_position(node.value)  # as in ``param_groups[0]["lr"]``
        return is_extent and _is_lookup(node.value)
    return _is_lookup(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _is_position(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and _is_lookup(node.value)


def _unwrapped(node: ast.expr) -> Iterator[ast.expr]:
    yield node
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).rpartition(".")[2] in _WRAPPERS:
        yield from _unwrapped(node.args[0])


def _compiled(expression: str) -> CodeType:
    return compile(expression, "<frozen batchfit>", "eval")  # under that name it is none of the user's code

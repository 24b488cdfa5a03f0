"""The statements in the user's source that may count. Which of them do shows only as they run."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from batchfit.programs.source_loops import Condition, Variable, condition_of, variable_of


@dataclass(frozen=True, eq=False)
class Update:
    """A change of a variable that builds on its own value."""

    variable: Variable
    rule: Condition | None = None  # gives the next value; None for a plain sum, which its rate tells
    appends: bool = False  # to a list, whose length is then the count
    field: Variable | None = None  # of the object in that variable, which is then the count
    is_by_method: bool = False  # of that object, rather than by an assignment

    @property
    def text(self) -> str:
        return f"len({self.variable.text})" if self.appends else (self.field or self.variable).text


def updates_by_line(tree: ast.AST) -> dict[int, list[Update]]:
    reads = _Reads(tree)
    found: dict[int, list[Update]] = defaultdict(list)
    for node in ast.walk(tree):
        for target, value in _assignments(node):
            if variable := variable_of(target):
                found[target.lineno] += _by_assignment(variable, target, value, reads)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            found[node.lineno] += _by_call(node.value, reads)
    return {line: updates for line, updates in found.items() if updates}


class _Reads:
    """What the source reads of its objects. A library's other counts, such as pointers, are left alone."""

    def __init__(self, tree: ast.AST) -> None:
        nodes = list(ast.walk(tree))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        callees = {call.func for call in calls}
        self._fields: dict[str, dict[str, Variable]] = defaultdict(dict)
        for node in nodes:
            is_read = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Load)
            if is_read and node not in callees and (field := variable_of(node)):  # type: ignore[arg-type]
                self._fields[ast.unparse(node.value)][field.text] = field  # type: ignore[attr-defined]

        # A call can cap what it returns, and a jump would then overshoot. So it must be a plain sum somewhere.
        terms = (term for node in nodes for value in _uncapped_values(node) for term in _terms(value))
        self.summed = {variable.key for term in terms if (variable := variable_of(term))}

        divisors = {node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)}
        lengths = [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == "len" and call.args]
        measured = {ast.unparse(call.args[0]) for call in lengths if call not in divisors}  # not just for a mean
        methods = (call.func for call in calls if isinstance(call.func, ast.Attribute))
        # Then all its lists are lengthened, since those that are kept side by side must stay equally long.
        self.counts_by_length = any(one.attr == "append" and ast.unparse(one.value) in measured for one in methods)

    def fields_of(self, variable: Variable) -> list[Variable]:
        if variable.is_item:  # to watch it would keep its dict alive, and that may be a step's outputs
            return []
        return list(self._fields.get(variable.text, {}).values())


def _uncapped_values(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        is_cap = isinstance(node.func, ast.Name) and node.func.id in ("min", "max")
        return [] if is_cap else [*node.args, *(keyword.value for keyword in node.keywords)]
    if isinstance(node, ast.Return) and node.value:
        return node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
    return [value for _, value in _assignments(node)]


def _terms(value: ast.expr) -> list[ast.expr]:
    is_sum = isinstance(value, ast.BinOp) and isinstance(value.op, (ast.Add, ast.Sub))
    return [value.left, value.right] if is_sum else []  # type: ignore[attr-defined]


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.AugAssign):
        yield node.target, ast.BinOp(node.target, node.op, node.value)
    elif isinstance(node, ast.NamedExpr):
        yield node.target, node.value
    for target in node.targets if isinstance(node, ast.Assign) else ():
        value = node.value  # type: ignore[attr-defined]
        if not isinstance(target, ast.Tuple):
            yield target, value
        elif isinstance(value, ast.Tuple):
            yield from zip(target.elts, value.elts, strict=False)
        else:
            yield from ((part, value) for part in target.elts)


def _by_assignment(variable: Variable, target: ast.expr, value: ast.expr, reads: _Reads) -> list[Update]:
    """``step += 1``, ``state = advanced(state)``, or one with a rule, such as ``length = min(length + 1, longest)``."""
    uses = sum(type(part) is type(target) and ast.unparse(part) == variable.text for part in ast.walk(value))
    rule = condition_of(value, None) if uses else None
    if any(_is_own_value(variable, target, term) for term in _terms(value)) and not (rule and uses > 1):
        return [Update(variable)]
    if rule:
        return [Update(variable, rule)] if variable.text in rule.operands else []
    if not (isinstance(value, ast.Call) and any(_is_own_value(variable, target, part) for part in ast.walk(value))):
        return []
    updates = [Update(variable), *(Update(variable, field=field) for field in reads.fields_of(variable))]
    return [update for update in updates if (update.field or variable).key in reads.summed]


def _is_own_value(variable: Variable, target: ast.expr, node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(target, (ast.Attribute, ast.Subscript)):  # as ``get`` and ``getattr``
        text = ast.unparse(node)
        return ast.unparse(target.value) in text and repr(variable.key) in text
    return type(node) is type(target) and ast.unparse(node) == variable.text


def _by_call(call: ast.Call, reads: _Reads) -> list[Update]:
    """``bar.update()``, ``losses.append(loss)`` or ``steps.add_(1)``."""
    if not isinstance(call.func, ast.Attribute) or (variable := variable_of(call.func.value)) is None:
        return []
    if call.func.attr == "append":
        return [Update(variable, appends=True)] if reads.counts_by_length else []
    if call.func.attr in ("add_", "sub_"):
        return [Update(variable)]
    return [Update(variable, field=field, is_by_method=True) for field in reads.fields_of(variable)]

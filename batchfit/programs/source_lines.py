"""What the user's source says about its lines: which are loops to skip through, and which could take memory."""

import ast
import inspect
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property

from batchfit.programs.records import Line
from batchfit.programs.source_loops import Condition, Update, conditions_in, conjuncts, iterated_by, update_in

_MAKES_TENSORS = {"to", "cuda", "backward", "generate", "deepcopy", "AveragedModel", "requires_grad_", "to_device"}
_MODEL_NAME = re.compile(r"(.*_)?(model|net|generator|discriminator|encoder|decoder|critic|teacher|vae|unet)|net[A-Z]")
_TORCH_CALL = re.compile(r"torch\.(cat|stack|matmul|einsum|cdist|\w+_like|autograd\.grad)|F\.interpolate")
_TRAINER_CALL = re.compile(r"(self\.)?trainer\.(fit|train|test|validate|predict|evaluate)")
_TAKES_NO_MEMORY = re.compile(
    r"print|len|int|float|str|min|max|round|format|item|time|perf_counter|flush|write|info|debug|warning|"
    r"set_description|set_postfix|add_scalar|join|makedirs|mkdir|isinstance"
)
_LEAVING = (ast.Return, ast.Continue, ast.Break, ast.Raise)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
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
        for node in dict.fromkeys(node for loop in loops for node in iterated_by(loop, assignments)):
            found[node.lineno].append(node)
        return dict(found)

    @cached_property
    def while_loops(self) -> dict[int, int]:
        """Each one's last line, by its first. One that yields belongs to the data of another loop."""
        loops = (one for one in self.statements if isinstance(one, ast.While) and not _yields(one))
        return {loop.lineno: loop.body[-1].end_lineno or loop.lineno for loop in loops}

    @cached_property
    def updates(self) -> dict[int, Update]:
        return {one.lineno: update for one in self.statements if (update := update_in(one))}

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
        return frozenset([*self.iterated, *self.while_loops, *self.updates, *self.conditions_by_line])

    def settled_lines(self, never_is: Callable[[Condition, bool], bool], early: Container[int]) -> Iterator[int]:
        """Where the branches begin that the real run does not take. ``early`` lines ran only before the first step."""

        def is_ruled_out(node: ast.expr, outcome: bool) -> bool:
            return node in self.conditions and never_is(self.conditions[node], outcome)

        for block in (block for owner in (self.tree, *self.statements) for block in _blocks(owner)):
            for index, node in enumerate(block):
                if not isinstance(node, ast.If):
                    continue
                is_early = node.lineno in early
                if is_early or any(is_ruled_out(part, True) for part in (node.test, *conjuncts(node.test))):
                    yield node.body[0].lineno
                if is_early or is_ruled_out(node.test, False):
                    after = block[index + 1 :] if isinstance(node.body[-1], _LEAVING) else []
                    yield from (one.lineno for one in (*node.orelse[:1], *after[:1]))

    def constants(self) -> list[object]:
        return [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]


class Reach:
    """The lines that a trial ran, against the source."""

    def __init__(
        self,
        sources: Iterable[Source],
        lines: Iterable[Line],
        model_lines: Iterable[Line],
        settled: Iterable[Line] = (),
    ) -> None:
        """``settled``: the first lines of branches that the real run does not take either."""
        self._sources = list(sources)
        self._settled = set(settled)
        self._lines = set(lines)
        calling = set(model_lines)
        # What was called on the lines where a model ran, and holds no other call's name by chance.
        self._models = {
            _text(call.func)
            for source in self._sources
            for statement in source.statements
            for call in _own_calls(statement)
            if (source.file, call.lineno) in calling and _is_plain_callee(call)
        }
        self._functions: dict[str, list[ast.AST]] = defaultdict(list)
        for source in self._sources:
            for node in source.statements:
                if isinstance(node, _SCOPES):
                    self._functions[node.name].append(node)

    def unreached(self) -> list[Line]:
        """The first line that runs a model or makes tensors, in each stretch that did not run."""
        return [(source.file, line) for source in self._sources for line in self._missed(source, source.tree.body)]

    def is_heavy(self, line: Line) -> bool:
        source = next(source for source in self._sources if source.file == line[0])
        calls = (call for statement in source.statements for call in _own_calls(statement))
        return any(self._is_heavy(call, 0) for call in calls if call.lineno == line[1])

    def has_waiting_branch(self, recent: set[Line]) -> bool:
        """Whether such a line lies behind a test that the run keeps making."""
        for source in self._sources:
            for owner in (source.tree, *source.statements):
                for block in _blocks(owner):
                    for index, node in enumerate(block):
                        is_tested = isinstance(node, ast.If) and (source.file, node.lineno) in recent
                        if isinstance(node, ast.If) and is_tested:
                            leaves = isinstance(node.body[-1], (ast.Return, ast.Continue))
                            branches = (node.body, node.orelse, block[index + 1 :] * leaves)
                            waiting = (one for one in branches if one and self._is_open(source, one))
                            if any(map(self._first_heavy, waiting)):
                                return True
        return False

    def _missed(self, source: Source, block: list[ast.stmt]) -> Iterator[int]:
        stretch: list[ast.stmt] = []
        for statement in block:
            if isinstance(statement, _SCOPES):
                # A function that nothing called is dead code, unless a trainer would call it.
                if isinstance(statement, ast.ClassDef) or self._ran(source, *statement.body) or _is_hook(statement):
                    yield from self._missed(source, statement.body) if self._is_used(source, statement) else ()
            elif not self._ran(source, statement):
                stretch.append(statement)
            elif not (isinstance(statement, ast.If) and "__name__" in _text(statement.test)) or self._ran(
                source, *statement.body
            ):
                for inner in _blocks(statement):
                    yield from self._missed(source, inner)
        if self._is_open(source, stretch) and (self._ran(source, *block) or block is not source.tree.body):
            yield from filter(None, [self._first_heavy(stretch)])

    def _is_open(self, source: Source, stretch: list[ast.stmt]) -> bool:
        """Whether it has not run, and may in the real run."""
        return (
            bool(stretch) and not self._ran(source, *stretch) and (source.file, stretch[0].lineno) not in self._settled
        )

    def _is_used(self, source: Source, scope: ast.stmt) -> bool:
        if not isinstance(scope, ast.ClassDef):
            return True
        methods = [node for node in scope.body if isinstance(node, _SCOPES)]
        is_callback = any("Callback" in _text(base) for base in scope.bases)
        return is_callback or any(self._ran(source, *method.body) for method in methods)

    def _ran(self, source: Source, *statements: ast.stmt) -> bool:
        spans = (range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in statements)
        return any((source.file, line) in self._lines for span in spans for line in span)

    def _first_heavy(self, nodes: Iterable[ast.AST], depth: int = 2) -> int | None:
        calls = (call for node in nodes for call in ast.walk(node) if isinstance(call, ast.Call))
        return min((call.lineno for call in calls if self._is_heavy(call, depth)), default=None)

    def _is_heavy(self, call: ast.Call, depth: int) -> bool:
        name = _name(call)
        callee = _text(call.func)
        if name in _MAKES_TENSORS or callee in self._models or _MODEL_NAME.fullmatch(name):
            return True
        if _TORCH_CALL.fullmatch(callee) or _TRAINER_CALL.fullmatch(callee):
            return True
        if callee.startswith("torch.") and any(keyword.arg == "device" for keyword in call.keywords):
            return True
        return depth > 0 and self._first_heavy(self._functions.get(name, ()), depth - 1) is not None


def _is_hook(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return bool(
        re.fullmatch(r"on_(train|validation|epoch|step|fit|evaluate|log|save)\w*|validation_step", function.name)
    )


def never_returns(generator: object) -> bool:
    """Whether it is one whose function ends in a ``while True`` with no way out."""
    if not inspect.isgenerator(generator):
        return False
    code = generator.gi_code
    functions = (one for one in Source(code.co_filename).statements if isinstance(one, ast.FunctionDef))
    for function in (one for one in functions if one.name == code.co_name and one.lineno >= code.co_firstlineno):
        last = function.body[-1]
        is_unbounded = isinstance(last, ast.While) and isinstance(last.test, ast.Constant)
        is_unbounded |= (
            isinstance(last, ast.For) and isinstance(last.iter, ast.Call) and _name(last.iter) in ("count", "cycle")
        )
        inner = (node for node in ast.walk(last) if isinstance(node, (ast.For, ast.While)) and node is not last)
        theirs = {node for loop in inner for node in ast.walk(loop) if isinstance(node, ast.Break)}
        exits = {node for node in ast.walk(last) if isinstance(node, (ast.Break, ast.Return))}
        return is_unbounded and exits <= theirs
    return False


def _yields(statement: ast.stmt) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(statement))


def _is_plain_callee(call: ast.Call) -> bool:
    is_attribute = isinstance(call.func, ast.Attribute) and _text(call.func.value) == "self"
    return (isinstance(call.func, ast.Name) or is_attribute) and not _TAKES_NO_MEMORY.fullmatch(_name(call))


def _blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Not the handlers of errors, which a good run never enters."""
    yield from filter(None, (getattr(statement, name, None) for name in ("body", "orelse", "finalbody")))
    yield from (case.body for case in getattr(statement, "cases", ()))


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Without the statements nested in it."""
    for name, value in ast.iter_fields(statement):
        for part in value if isinstance(value, list) else [value]:
            if name not in _BLOCKS and isinstance(part, ast.AST):
                yield from ast.walk(part)


def _own_calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in _own_nodes(statement) if isinstance(node, ast.Call))


def _own_lines(statement: ast.stmt) -> set[int]:
    return {statement.lineno, *(call.lineno for call in _own_calls(statement))}


def may_take_memory(statement: ast.stmt, harmless: re.Pattern[str] = _TAKES_NO_MEMORY) -> bool:
    """``harmless`` names further calls that do not."""
    names = map(_name, _own_calls(statement))
    has_call = any(not _TAKES_NO_MEMORY.fullmatch(name) and not harmless.fullmatch(name) for name in names)
    return has_call or any(isinstance(node, ast.MatMult) for node in _own_nodes(statement))


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _text(node: ast.AST) -> str:
    return ast.unparse(node)

"""Which of the user's lines could take memory, and have not run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from batchfit.programs.records import Line
from batchfit.programs.source_lines import SCOPES, Source, blocks_of, is_plain_callee, name_of, own_calls

_MAKES_TENSORS = {"to", "cuda", "backward", "generate", "deepcopy", "AveragedModel", "requires_grad_", "to_device"}
_TORCH_CALL = re.compile(r"torch\.(cat|stack|matmul|einsum|cdist|\w+_like|autograd\.grad)|F\.interpolate")
_TRAINER_CALL = re.compile(r"(self\.)?trainer\.(fit|train|test|validate|predict|evaluate)")


class Reach:
    """The lines that a trial ran, against the source."""

    def __init__(
        self,
        sources: Iterable[Source],
        lines: Iterable[Line],
        model_lines: Iterable[Line],
        settled: Iterable[Line] = (),
        model_names: Iterable[str] = (),
    ) -> None:
        """``settled``: the first lines of branches that the real run does not take either."""
        self._model_names = set(model_names)
        self._sources = list(sources)
        self._settled = set(settled)
        self._lines = set(lines)
        calling = set(model_lines)
        # What was called on the lines where a model ran, and holds no other call's name by chance.
        self._models = {
            ast.unparse(call.func)
            for source in self._sources
            for statement in source.statements
            for call in own_calls(statement)
            if (source.file, call.lineno) in calling and is_plain_callee(call)
        }
        # A function that has not run may be given a model, under any name.
        functions = (
            node for source in self._sources for node in source.statements if isinstance(node, ast.FunctionDef)
        )
        self._on_arguments = {
            call
            for function in functions
            for call in ast.walk(function)
            if isinstance(call, ast.Call) and ast.unparse(call.func) in (one.arg for one in function.args.args)
        }
        self._functions: dict[str, list[ast.AST]] = defaultdict(list)
        for source in self._sources:
            for node in source.statements:
                if isinstance(node, SCOPES):
                    self._functions[node.name].append(node)
        self._skipped: set[ast.stmt] = set()
        self._skipped.update([*self._skipped_beside_tests(calling)])

    def unreached(self) -> list[Line]:
        """The first line that runs a model or makes tensors, in each stretch that did not run."""
        return [(source.file, line) for source in self._sources for line in self._missed(source, source.tree.body)]

    def is_heavy(self, line: Line) -> bool:
        source = next(source for source in self._sources if source.file == line[0])
        calls = (call for statement in source.statements for call in own_calls(statement))
        return any(self._is_heavy(call, 0) for call in calls if call.lineno == line[1])

    def has_waiting_branch(self, recent: set[Line]) -> bool:
        """Whether such a line lies behind a test that the run keeps making."""
        for source in self._sources:
            for owner in (source.tree, *source.statements):
                for block in blocks_of(owner):
                    for index, node in enumerate(block):
                        is_tested = isinstance(node, ast.If) and (source.file, node.lineno) in recent
                        if isinstance(node, ast.If) and is_tested:
                            leaves = isinstance(node.body[-1], (ast.Return, ast.Continue))
                            branches = (node.body, node.orelse, block[index + 1 :] * leaves)
                            waiting = (one for one in branches if one and self._is_open(source, one))
                            if any(map(self._first_heavy, waiting)):
                                return True
        return False

    def _skipped_beside_tests(self, calling: set[Line]) -> Iterator[ast.stmt]:
        """In ``if due: evaluate()`` the line runs either way. What it calls shows whether the branch did."""
        bodies = [(source, node) for source in self._sources for node in source.statements if isinstance(node, SCOPES)]
        idle = self._functions.keys() - {node.name for source, node in bodies if self._ran(source, *node.body)}
        for source in self._sources:
            for node in source.statements:
                if not (isinstance(node, ast.If) and node.body[0].lineno == node.test.end_lineno):
                    continue
                calls = [call for statement in node.body for call in own_calls(statement)]
                runs_model = any(
                    ast.unparse(call.func) in self._models and name_of(call) in self._model_names for call in calls
                )
                is_missed = runs_model and (source.file, node.body[0].lineno) not in calling
                if is_missed or any(isinstance(call.func, ast.Name) and call.func.id in idle for call in calls):
                    yield from node.body

    def _missed(self, source: Source, block: list[ast.stmt]) -> Iterator[int]:
        stretch: list[ast.stmt] = []
        for statement in block:
            if isinstance(statement, SCOPES):
                # A function that nothing called is dead code, unless a trainer would call it.
                if isinstance(statement, ast.ClassDef) or self._ran(source, *statement.body) or _is_hook(statement):
                    yield from self._missed(source, statement.body) if self._is_used(source, statement) else ()
            elif not self._ran(source, statement):
                stretch.append(statement)
            elif not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)) or self._ran(
                source, *statement.body
            ):
                for inner in blocks_of(statement):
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
        methods = [node for node in scope.body if isinstance(node, SCOPES)]
        is_callback = any("Callback" in ast.unparse(base) for base in scope.bases)
        return is_callback or any(self._ran(source, *method.body) for method in methods)

    def _ran(self, source: Source, *statements: ast.stmt) -> bool:
        spans = (
            range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in statements if node not in self._skipped
        )
        return any((source.file, line) in self._lines for span in spans for line in span)

    def _first_heavy(self, nodes: Iterable[ast.AST], depth: int = 2) -> int | None:
        calls = (call for node in nodes for call in ast.walk(node) if isinstance(call, ast.Call))
        return min((call.lineno for call in calls if self._is_heavy(call, depth)), default=None)

    def _is_heavy(self, call: ast.Call, depth: int) -> bool:
        name = name_of(call)
        callee = ast.unparse(call.func)
        if name in _MAKES_TENSORS or callee in self._models or name in self._model_names or call in self._on_arguments:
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

"""Who asks about a path, and whether the answer could change what the program does."""

import ast
import functools
import linecache
import os
import re
from types import FrameType

from batchfit.core.users_code import PACKAGE, installed_package, is_users_file

_PYTHON = os.path.dirname(os.__file__)
# Python's own functions that look at a path only on their way to something else.
_IN_PASSING = re.compile(r"_?(makedirs|mkdir|(join)?realpath|resolve|copy\w*|move|rmtree|which|\w+cache|getsource\w*)")
# Loggers number their folders, and the others search the import path.
_KEEPS_BOOKS = re.compile(
    r"[/\\](log(ger|ging)s?|tensorboard\w*|wandb|mlflow|comet_ml|clearml|neptune\w*|aim|dvclive|swanlab|trackio"
    r"|importlib(_metadata)?|pkg_resources|pkgutil|filelock)([/\\]|\.py)"
)


def is_incidental(frame: FrameType | None) -> bool:
    """``frame`` is the one that called a function of ``os``."""
    while frame and _is_pythons(frame):
        if _IN_PASSING.fullmatch(frame.f_code.co_name) or _keeps_books(frame.f_code.co_filename, _PYTHON):
            return True
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(PACKAGE):
        return True
    while frame and not is_users_file(file := frame.f_code.co_filename):
        if _keeps_books(file, os.path.dirname(installed_package(file) or os.__file__)):
            return True
        if "warn" in frame.f_code.co_name:  # as of a folder that is not empty
            return True
        frame = frame.f_back
    return False


def is_users(frame: FrameType | None) -> bool:
    asker = _outside_python(frame)
    return asker is not None and is_users_file(asker.f_code.co_filename)


def only_creates_folder(frame: FrameType | None) -> bool:
    """As in ``if not os.path.exists(folder): os.makedirs(folder)``."""
    asker = _outside_python(frame)
    return asker is not None and asker.f_lineno in _lines_that_guard_a_creation(asker.f_code.co_filename)


def _keeps_books(file: str, root: str) -> bool:
    return file.startswith(root) and bool(_KEEPS_BOOKS.search(file.removeprefix(root)))


def _is_pythons(frame: FrameType) -> bool:
    """By its name alone, since ``installed_package`` lists folders, and would come back here."""
    file = frame.f_code.co_filename
    return file.startswith((_PYTHON + os.sep, "<frozen")) and "-packages" + os.sep not in file


def _outside_python(frame: FrameType | None) -> FrameType | None:
    while frame and _is_pythons(frame):
        frame = frame.f_back
    return frame


@functools.cache
def _lines_that_guard_a_creation(file: str) -> frozenset[int]:
    text = "".join(linecache.getlines(file))
    try:
        nodes = list(ast.walk(ast.parse(text))) if re.search("mkdir|makedirs", text) else []
    except (SyntaxError, ValueError):
        return frozenset()
    tests = [node.test for node in nodes if isinstance(node, ast.If) and _only_creates(node)]
    return frozenset(line for test in tests for line in range(test.lineno, (test.end_lineno or test.lineno) + 1))


def _only_creates(branch: ast.If) -> bool:
    if branch.orelse or not all(isinstance(statement, ast.Expr) for statement in branch.body):
        return False
    return any(re.search(r"\b(mkdirs?|makedirs)\(", ast.unparse(statement)) for statement in branch.body)

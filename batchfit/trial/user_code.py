"""Signs that a run changes as it goes, so that its first steps do not stand for it.

Any sign will do: a false one only costs the time of following the whole run.
"""

import dis
import itertools
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType

import torch

from batchfit.core.users_code import is_users_file
from batchfit.data.reachable import held_by, is_users, reachable
from batchfit.report import following as prose

_CLOCK = re.compile(r"(.*_)?(epoch|global_step|step_count|iteration|batches_that_stepped)|(total_)?batch_idx")
_CHANCE = re.compile(r"random|rand|randint|uniform|choice|bernoulli")
_BRANCH = re.compile(r"POP_JUMP.*")
_LATE_HOOK = re.compile(r"on_(\w*epoch_\w+|(train|validation|test|predict|fit)_end|evaluate|log|save)|set_epoch")
# The argument in which Lightning gives the batch's number, whatever its name.
_INDEX_POSITIONS = {"training_step": 2, "validation_step": 2, "test_step": 2, "predict_step": 2}
_INDEX_HOOK = re.compile(r"on_\w+_batch_(start|end)")
_SETS_UP = re.compile(r"__init__|configure_optimizers|.*state_dict|on_(save|load)_checkpoint")
_MOST_OBJECTS = 20_000  # they are walked again for every batch of a validation
_USUAL_STEPS, _MOST_STEPS, _ROUND = 1000, 10_000, 50  # the intervals that people choose: round, and seldom longer
_STEPS_BEYOND = 30  # for a proof after the last interval


class UserCode:
    def __init__(self, roots: Iterable[object]) -> None:
        self._objects = list(_objects(roots))
        functions = (item.__code__ for item in self._objects if isinstance(item, FunctionType))
        self._codes = [inner for code in functions if is_users_file(code.co_filename) for inner in _with_nested(code)]

    def change(self) -> str:
        return next(filter(None, map(_change_in, self._codes)), "")

    def lines(self) -> set[tuple[str, int]]:
        return {(_file(code), line) for code in self._codes for _, _, line in code.co_lines() if line}

    def steps_to_see(self) -> int:
        """Past the intervals that people choose, and past the round numbers that this code holds."""
        numbers = [*(value for code in self._codes for value in code.co_consts), *_whole_numbers(self._objects)]
        intervals = (n for n in numbers if type(n) is int and n <= _MOST_STEPS and n % _ROUND == 0)
        return max([_USUAL_STEPS, *intervals]) + _STEPS_BEYOND


class Counts:
    """Looks at the code's counters and containers between batches."""

    def __init__(self) -> None:
        self._roots: list[object] = []
        self._seen: list[tuple[object, ...]] = []

    def include(self, *roots: object) -> None:
        self._roots += roots

    def look(self) -> None:
        if not self.keep_changing():
            objects = list(_objects(self._roots))
            lengths = sum(len(item) for item in objects if isinstance(item, (list, dict, set, deque)))
            counters = [repr(item) for item in objects if type(item) is itertools.count]
            self._seen.append((lengths, *counters, *_whole_numbers(objects)))

    def keep_changing(self) -> bool:
        """What the first step sets up is no change."""
        return sum(before != after for before, after in itertools.pairwise(self._seen[1:])) >= 2

    def close(self) -> None:
        if self._seen:
            self.look()
        self._roots.clear()


def _objects(roots: Iterable[object]) -> Iterator[object]:
    parts = (list(root.modules()) if isinstance(root, torch.nn.Module) else [root] for root in roots)
    return itertools.islice(reachable(itertools.chain.from_iterable(parts)), _MOST_OBJECTS)


def _whole_numbers(objects: Sequence[object]) -> Iterator[int]:
    """Libraries count for their own ends, as a metric does its updates, so their objects are left out."""
    installed = (
        item for item in objects if str(type(item).__module__).partition(".")[0] not in sys.stdlib_module_names
    )
    theirs = {id(held) for item in installed if not is_users(item) for held in held_by(item) if type(held) is dict}
    for item in objects:
        if isinstance(item, FunctionType) or (type(item) in (list, dict) and id(item) not in theirs) or is_users(item):
            yield from (value for value in held_by(item) if type(value) is int)


def _change_in(code: CodeType) -> str:
    if _SETS_UP.fullmatch(code.co_name):
        return ""
    instructions = list(dis.get_instructions(code))
    if _LATE_HOOK.fullmatch(code.co_name) and any(one.opname.startswith(("CALL", "STORE")) for one in instructions):
        return prose.LATE_HOOK.format(function=code.co_name)
    if code.co_name == "__iter__" and any(one.opname == "STORE_ATTR" for one in instructions):
        return prose.COUNTS_PASSES
    loaded = [one.argval for one in instructions if "LOAD" in one.opname and one.opname != "LOAD_CONST"]
    names = [name for value in loaded for name in (value if isinstance(value, tuple) else [value])]  # 3.13 pairs them
    arguments = [name for name in code.co_varnames[: code.co_argcount] if not name.startswith("dataloader")]
    position = -1 if _INDEX_HOOK.fullmatch(code.co_name) else _INDEX_POSITIONS.get(code.co_name, len(arguments))
    index = arguments[position] if arguments and position < len(arguments) else None
    # Datasets augment at random, which the scan of the data covers.
    by_chance = code.co_name in ("forward", *_INDEX_POSITIONS) or "step" in code.co_name or "loss" in code.co_name
    by_chance &= any(_BRANCH.fullmatch(one.opname) for one in instructions)
    for name in (name for name in names if isinstance(name, str)):
        if name == index or _CLOCK.fullmatch(name) or (by_chance and _CHANCE.fullmatch(name)):
            return prose.READS_CLOCK.format(function=code.co_name, name=name)
    return ""


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _file(code: CodeType) -> str:
    return code.co_filename if code.co_filename.startswith("<") else os.path.abspath(code.co_filename)

"""What the user's code shows of a run before it runs: where it takes up a framework's clock, and its round numbers.

Only the names that a framework or Python has fixed are looked for, never those that the user chose.
"""

import dis
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType

import torch

from batchfit.core.users_code import is_users_file
from batchfit.data.reachable import held_by, is_users, reachable
from batchfit.report import following as prose

# Attributes of Lightning's modules and loops, of the Hugging Face Trainer's state, and of PyTorch's own counters.
_CLOCK = {
    "batch_idx",
    "batch_progress",
    "current_epoch",
    "global_step",
    "is_last_batch",
    "last_epoch",
    "num_batches_tracked",
    "num_input_tokens_seen",
    "total_batch_idx",
}
_TRAINER_CLOCK = _CLOCK | {"epoch"}  # a word that means the clock only where the Hugging Face Trainer is at hand
_LATE_HOOK = re.compile(r"on_(\w*epoch_\w+|(train|validation|test|predict|fit)_end|evaluate|log|save)|set_epoch")
# The argument in which Lightning gives the batch's number, whatever its name.
_INDEX_POSITIONS = {"training_step": 2, "validation_step": 2, "test_step": 2, "predict_step": 2}
_LOADER_ARGUMENTS = ("dataloader_idx", "dataloader_iter")
_INDEX_HOOK = re.compile(r"on_\w+_batch_(start|end)")
_SETS_UP = re.compile(r"__init__|configure_optimizers|.*state_dict|on_(save|load)_checkpoint")
_MOST_OBJECTS = 20_000  # they are walked again for every batch of a validation
_USUAL_STEPS, _MOST_STEPS, _ROUND = 1000, 10_000, 50  # the intervals that people choose: round, and seldom longer
_STEPS_BEYOND = 30  # for a proof after the last interval


class UserCode:
    def __init__(self, roots: Iterable[object]) -> None:
        self._objects = list(objects_of(roots))
        functions = (item.__code__ for item in self._objects if isinstance(item, FunctionType))
        self._codes = [inner for code in functions if is_users_file(code.co_filename) for inner in _with_nested(code)]

    def change(self) -> str:
        clock = _TRAINER_CLOCK if any(map(_is_from_trainer, self._objects)) else _CLOCK
        return next(filter(None, (_change_in(code, clock) for code in self._codes)), "")

    def lines(self) -> set[tuple[str, int]]:
        return {(_file(code), line) for code in self._codes for _, _, line in code.co_lines() if line}

    def steps_to_see(self) -> int:
        """Past the intervals that people choose, and past the round numbers that this code holds."""
        numbers = [*(value for code in self._codes for value in code.co_consts), *numbers_in(self._objects)]
        intervals = (n for n in numbers if type(n) is int and n <= _MOST_STEPS and n % _ROUND == 0)
        return max([_USUAL_STEPS, *intervals]) + _STEPS_BEYOND


def objects_of(roots: Iterable[object]) -> Iterator[object]:
    parts = (list(root.modules()) if isinstance(root, torch.nn.Module) else [root] for root in roots)
    return itertools.islice(reachable(itertools.chain.from_iterable(parts)), _MOST_OBJECTS)


def numbers_in(objects: Sequence[object]) -> Iterator[int | float]:
    """Libraries count for their own ends, as a metric does its updates, so their objects are left out."""
    installed = (
        item for item in objects if str(type(item).__module__).partition(".")[0] not in sys.stdlib_module_names
    )
    theirs = {id(held) for item in installed if not is_users(item) for held in held_by(item) if type(held) is dict}
    for item in objects:
        if isinstance(item, FunctionType) or (type(item) in (list, dict) and id(item) not in theirs) or is_users(item):
            yield from (value for value in held_by(item) if isinstance(value, (int, float)) and type(value) is not bool)


def _is_from_trainer(item: object) -> bool:
    kind = item if isinstance(item, type) else type(item)
    return any(str(base.__module__).startswith("transformers.trainer") for base in kind.__mro__)


def _change_in(code: CodeType, clock: set[str]) -> str:
    if _SETS_UP.fullmatch(code.co_name):
        return ""
    instructions = list(dis.get_instructions(code))
    if _LATE_HOOK.fullmatch(code.co_name) and any(one.opname.startswith(("CALL", "STORE")) for one in instructions):
        return prose.LATE_HOOK.format(function=code.co_name)
    if code.co_name == "__iter__" and any(one.opname == "STORE_ATTR" for one in instructions):
        return prose.COUNTS_PASSES
    arguments = [name for name in code.co_varnames[: code.co_argcount] if name not in _LOADER_ARGUMENTS]
    position = -1 if _INDEX_HOOK.fullmatch(code.co_name) else _INDEX_POSITIONS.get(code.co_name, len(arguments))
    index = arguments[position : position + 1 or None]
    for one in instructions:
        wanted = clock if one.opname == "LOAD_ATTR" else index if "LOAD" in one.opname else ()
        names = one.argval if isinstance(one.argval, tuple) else [one.argval]  # 3.13 pairs them
        if "CONST" not in one.opname and (name := next((name for name in names if name in wanted), None)):
            return prose.READS_CLOCK.format(function=code.co_name, name=name)
    return ""


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _file(code: CodeType) -> str:
    return code.co_filename if code.co_filename.startswith("<") else os.path.abspath(code.co_filename)

"""Read, from the bytecode that a step ran, whether a later step could go another way.

A branch that was not taken is settled if its test rests only on options and shapes. It waits if the test rests on
something that varies by itself: a tensor's value, the time, or an iterator.
"""

import builtins
import dis
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, ModuleType

from batchfit.report import following as prose

# PyTorch's names. Its other ways to read a value, such as ``if tensor``, are noted as they happen.
_READS_VALUE = {"item", "tolist", "numpy"}
_SAMPLES = {"rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "random_", "uniform_"}
_CLOCK_MODULES = ("time", "datetime")
_FILLERS = ("EXTENDED_ARG", "NOT_TAKEN", "NOP")
_ENDS_STATEMENT = ("STORE_", "POP_TOP", "POP_JUMP", "JUMP", "RETURN_", "YIELD_", "RAISE_")
_ENDS_BRANCH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_", "RERAISE")

Name = tuple[CodeType | None, str]  # with its function, if it is a local variable


@dataclass
class FunctionRun:
    """What ran of one function, as offsets in its bytecode."""

    code: CodeType
    global_names: dict[str, object]
    ran: set[int] = field(default_factory=set)
    reads: set[int] = field(default_factory=set)  # where a tensor became a Python value
    calls: set[int] = field(default_factory=set)  # where it called other Python code, such as a model


@dataclass(frozen=True)
class _Statement:
    """The instructions that work out a value, and the one that stores, tests or returns it."""

    function: FunctionRun
    instructions: tuple[dis.Instruction, ...]

    @property
    def loaded(self) -> set[Name]:
        return {name for one in self.instructions if "LOAD" in one.opname for name in self._names(one)}

    @property
    def stored(self) -> set[Name]:
        """What a function returns goes by the function's name."""
        names = {name for one in self.instructions if one.opname.startswith("STORE") for name in self._names(one)}
        returns = self.instructions[-1].opname == "RETURN_VALUE"
        return names | {(None, self.function.code.co_name)} if returns else names

    @property
    def first_read(self) -> int | None:
        """Where it makes a Python value of a tensor's, if it does."""
        named = [one.offset for one in self.instructions if _gets_attribute(one, _READS_VALUE)]
        return min([*named, *self._own(self.function.reads)], default=None)

    @property
    def first_call(self) -> float:
        return min(self._own(self.function.calls), default=math.inf)

    @property
    def samples(self) -> bool:
        return any(_gets_attribute(one, _SAMPLES) for one in self.instructions)

    @property
    def slices(self) -> bool:
        return any(one.opname in ("BUILD_SLICE", "BINARY_SLICE") for one in self.instructions)

    @property
    def packs(self) -> bool:
        return any("LOAD" in one.opname and one.argval == "pack_padded_sequence" for one in self.instructions)

    @property
    def reads_time_or_iterator(self) -> bool:
        names = (one.argval for one in self.instructions if one.opname == "LOAD_GLOBAL")
        values = (self.function.global_names.get(name, vars(builtins).get(name)) for name in names)
        return any(value is next or _module_of(value) in _CLOCK_MODULES for value in values)

    @property
    def place(self) -> str:
        code = self.function.code
        offset = self.instructions[-1].offset
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"

    def _own(self, offsets: set[int]) -> list[int]:
        return [offset for offset in offsets if self.instructions[0].offset <= offset <= self.instructions[-1].offset]

    def _names(self, instruction: dis.Instruction) -> Iterator[Name]:
        if "CONST" not in instruction.opname:
            owner = self.function.code if "FAST" in instruction.opname else None
            values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]  # 3.13 pairs
            yield from ((owner, name) for name in values if isinstance(name, str))


def reason_to_differ(functions: Sequence[FunctionRun]) -> str:
    statements = [statement for function in functions for statement in _statements_run(function)]
    # Noise that goes into a model or a loss changes no shape, and no path through the code.
    drawn = {name for one in statements if one.samples and one.first_call == math.inf for name in one.stored}
    for statement in statements:
        is_direct = (read := statement.first_read) is not None and read < statement.first_call
        if is_direct and (statement.samples or statement.loaded & drawn):
            return prose.READS_A_DRAW.format(place=statement.place)
    varying = _varying(statements)
    if trims := next((one for one in statements if one.packs or (one.slices and one in varying)), None):
        return prose.TRIMS.format(place=trims.place)
    for statement in varying:
        if _leaves_work_out(statement.function, statement.instructions[-1]):
            return prose.WAITING_BRANCH.format(place=statement.place)
    return ""


def _statements_run(function: FunctionRun) -> Iterator[_Statement]:
    current: list[dis.Instruction] = []
    for instruction, has_run in _instructions(function):
        is_unpacked = instruction.opname.startswith("STORE_")  # as the second name in ``a, b = ...`` is
        if current and current[-1].opname.startswith(_ENDS_STATEMENT) and not is_unpacked:
            yield _Statement(function, tuple(current))
            current = []
        if has_run:
            current.append(instruction)
    if current:
        yield _Statement(function, tuple(current))


def _varying(statements: Sequence[_Statement]) -> list[_Statement]:
    """Those that read something that varies, and those that use what they stored."""
    found: list[_Statement] = []
    names: set[Name] = set()
    others = [(one, one.first_read is not None or one.reads_time_or_iterator, one.loaded) for one in statements]
    while new := [one for one, is_source, loaded in others if is_source or loaded & names]:
        others = [(one, False, loaded) for one, is_source, loaded in others if not is_source and not loaded & names]
        names.update(*(one.stored for one in new))
        found += new
    return found


def _leaves_work_out(function: FunctionRun, jump: dis.Instruction) -> bool:
    if "JUMP" not in jump.opname or not {"TRUE", "FALSE"} & set(jump.opname.split("_")):
        return False
    instructions = list(_instructions(function))
    sides = ([entry for entry in instructions if entry[0].offset >= start] for start in (jump.offset + 1, jump.argval))
    return any(map(_starts_with_unseen_work, sides))


def _starts_with_unseen_work(side: Sequence[tuple[dis.Instruction, bool]]) -> bool:
    """A branch that only raises, prints or leaves takes no memory."""
    has_work = False
    for instruction, has_run in side:
        name = instruction.opname
        if name == "RAISE_VARARGS":
            return False
        if has_run:
            break
        has_work |= _is_work(instruction)
        if name.startswith(_ENDS_BRANCH):
            break
    return has_work


def _is_work(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    if "CONST" in name:
        return instruction.argval is not None and not isinstance(instruction.argval, str)
    is_builtin = name == "LOAD_GLOBAL" and instruction.argval in vars(builtins)
    return name.startswith(("STORE_", "LOAD_")) and not is_builtin


def _instructions(function: FunctionRun) -> Iterator[tuple[dis.Instruction, bool]]:
    """With whether each ran. Python reports one with a long argument at the prefix that holds that."""
    has_prefix_run = False
    for instruction in dis.get_instructions(function.code):
        has_run = has_prefix_run or instruction.offset in function.ran
        has_prefix_run = has_run and instruction.opname == "EXTENDED_ARG"
        if instruction.opname not in _FILLERS:
            yield instruction, has_run


def _gets_attribute(instruction: dis.Instruction, names: set[str]) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in names


def _module_of(value: object) -> object:
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, (type, type(len))) else None

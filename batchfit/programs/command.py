"""A program's command: checked before it ever runs, and filled in for each trial."""

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from batchfit.core.commands import (
    REMOTE_STARTERS,
    SHELLS,
    flag_against_loading,
    is_python,
    program_name,
    simple_commands,
)
from batchfit.core.errors import InputError
from batchfit.report import programs as prose

SIZE, ACCUMULATION = "{batch_size}", "{accumulation_steps}"
_RUNS_RECIPES = re.compile(r"g?make|just")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    descriptors: tuple[int, ...] = ()  # of open files that it inherits

    @classmethod
    def checked(cls, given: Sequence[object], repeat_script: bool) -> "Command":
        if not given:
            raise InputError("The command is empty. Give one such as: python train.py --batch-size {batch_size}")
        if wrong := [word for word in given if not isinstance(word, (str, os.PathLike)) or "\0" in str(word)]:
            raise InputError(f"Each word of the command must be a string or a path, not {wrong[0]!r}.")
        command = cls(tuple(map(str, given)))
        if not any(SIZE in word for word in command.words):
            raise InputError(
                "The command has no {batch_size}, so no trial could change the size. Put it where the program takes "
                "its size, as in: python train.py --batch-size {batch_size}"
            )
        if starter := command.remote_starter:
            raise InputError(
                f"{starter} starts the program beyond batchfit's reach, where it could neither watch it nor protect "
                f"your files. Put batchfit inside, as in: {starter} ... batchfit find -- python train.py {SIZE}"
            )
        if shutil.which(command.words[0]) is None:
            raise InputError(prose.command_not_found(command.words[0], os.path.isfile(command.words[0])))
        for index, word in enumerate(command.words):
            if is_python(word) and (flag := flag_against_loading(command.words[index:])):
                raise InputError(prose.cannot_load(flag))
        if (script := command.shell_script) and not repeat_script:
            raise InputError(
                f"{script} runs commands of its own, which every trial would repeat. batchfit cannot hold back their "
                "uploads, nor on every system their writes. Give its Python command instead, or pass --repeat-script "
                "(repeat_script=True) if repeating them does no harm."
            )
        return command

    @property
    def takes_accumulation(self) -> bool:
        return any(ACCUMULATION in word for word in self.words)

    @property
    def remote_starter(self) -> str | None:
        """Also behind a launcher such as ``conda run``, and in ``sh -c``."""
        for words in simple_commands(self.words)[0]:
            before_python = itertools.takewhile(lambda word: not is_python(word) and not word.endswith(".py"), words)
            for previous, word in itertools.pairwise(["", *before_python]):
                if program_name(word) in REMOTE_STARTERS and previous in ("", "run", "exec", "--"):
                    return program_name(word)
        return None

    @property
    def shell_script(self) -> str | None:
        """The word that runs commands of its own, looking through such prefixes as ``env`` and ``srun``."""
        for word in self.words:
            path = shutil.which(word) or ""
            if SHELLS.fullmatch(program_name(path)) or _RUNS_RECIPES.fullmatch(program_name(path)):
                return word
            if is_python(word) or word.endswith(".py"):
                return None
            if path and _is_shell_file(path):
                return word
        return None

    def filled(self, size: int, accumulation_steps: int) -> list[str]:
        return [word.replace(SIZE, str(size)).replace(ACCUMULATION, str(accumulation_steps)) for word in self.words]


def _is_shell_file(path: str) -> bool:
    with open(path, "rb") as file:
        first, _, rest = file.read(300).partition(b"\n")
    # pyenv's shims, and pip's scripts in an environment with a long path, only start Python.
    only_starts_python = os.path.basename(os.path.dirname(path)) == "shims" or rest.startswith(b"'''exec'")
    return first.startswith(b"#!") and b"python" not in first and not only_starts_python

"""The numbers in a program's arguments, source and configuration, which hint at the steps that it singles out."""

import os
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from batchfit.programs.records import Inputs

_TEXT_FILES = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_LARGEST_BYTES = 200_000
_NUMBER = r"(\d[\d_]{1,10})(?![\w.])"
_INTERVAL = re.compile(rf"(\w*(?:_steps|interval|every|freq)\w*)\W{{1,4}}{_NUMBER}")
# These count the whole run, or change only the learning rate.
_NO_EVENT = re.compile(r"max|total|num_|warmup|decay")
_TRAINERS_DEFAULT = {"the Trainer's default interval": 500}


class NamedNumbers:
    def __init__(self, inputs: Callable[[], Inputs]) -> None:
        self._inputs = inputs

    @cached_property
    def all(self) -> set[int]:
        return {_value(text) for text in re.findall(rf"(?<![\w.]){_NUMBER}", self._text)}

    @cached_property
    def intervals(self) -> dict[str, int]:
        """Such as ``eval_steps``. What a trainer does then has no line in the user's files to be missed."""
        found = {name: _value(text) for name, text in _INTERVAL.findall(self._text) if not _NO_EVENT.search(name)}
        return found | (_TRAINERS_DEFAULT if "transformers.trainer" in sys.modules and not found else {})

    @cached_property
    def _text(self) -> str:
        files = [file for file in sorted(self._inputs().files) if file.endswith(_TEXT_FILES) and os.path.isfile(file)]
        texts = [Path(file).read_text(errors="replace") for file in files if os.path.getsize(file) < _LARGEST_BYTES]
        return "\n".join([*texts, " ".join(sys.argv).replace("-", "_")])  # the arguments last, as they win


def _value(text: str) -> int:
    return int(text.replace("_", ""))

"""The numbers in a program's arguments, source and configuration, which hint at the steps that it singles out."""

import os
import re
import sys
from pathlib import Path

from batchfit.programs.records import Inputs

_TEXT_FILES = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_LARGEST_BYTES = 200_000  # a larger file is data
_NUMBER = r"(\d[\d_]{1,10})(?![\w.])"
_INTERVAL = re.compile(rf"\b(\w*(?:_steps|interval|every|freq)\w*)\W{{1,4}}{_NUMBER}")
# These count the whole run, or change only the learning rate.
_NO_EVENT = re.compile(r"max|total|num_|warmup|decay")


def read_named_numbers(inputs: Inputs) -> tuple[frozenset[int], dict[str, int]]:
    """All of them, and the intervals, such as ``eval_steps``. What a trainer does then has no line to be missed."""
    files = [file for file in sorted(inputs.files) if file.endswith(_TEXT_FILES) and os.path.isfile(file)]
    texts = [Path(file).read_text(errors="replace") for file in files if os.path.getsize(file) < _LARGEST_BYTES]
    text = "\n".join([*texts, " ".join(sys.argv).replace("-", "_")])  # the arguments last, as they win
    intervals = {name: _value(number) for name, number in _INTERVAL.findall(text) if not _NO_EVENT.search(name)}
    if not intervals and "transformers.trainer" in sys.modules:
        intervals = {"the Trainer's default interval": 500}
    return frozenset(map(_value, re.findall(rf"(?<![\w.]){_NUMBER}", text))), intervals


def _value(text: str) -> int:
    return int(text.replace("_", ""))

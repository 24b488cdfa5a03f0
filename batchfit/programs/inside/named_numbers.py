"""The numbers in a program's arguments, source and configuration, which hint at the steps that it singles out."""

import os
import re
import sys
from pathlib import Path

from batchfit.programs.records import Inputs

_TEXT_FILES = (".py", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_LARGEST_BYTES = 200_000  # a larger file is data
_NUMBER = re.compile(r"(?<![\w.])\d[\d_]{1,10}(?![\w.])")


def read_named_numbers(inputs: Inputs) -> frozenset[int]:
    files = [file for file in sorted(inputs.files) if file.endswith(_TEXT_FILES) and os.path.isfile(file)]
    texts = [Path(file).read_text(errors="replace") for file in files if os.path.getsize(file) < _LARGEST_BYTES]
    return frozenset(int(number.replace("_", "")) for number in _NUMBER.findall("\n".join([*texts, *sys.argv])))

"""A command that makes one call in a new interpreter, with this one's import path, arguments and notebook cells."""

import linecache
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from batchfit.programs.command import Command
from batchfit.runners.process.interpreter import import_path

_START = (
    "import pathlib, pickle, sys; "
    "sys.path[:], call = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()); pickle.loads(call)()"
)


def command_calling(
    call: Callable[..., None], words: Sequence[str], folder: str, handles: tuple[int, ...] = ()
) -> Command:
    """``call`` gets the words, once their placeholders are filled in."""
    # A notebook's cells are in no file.
    cells = {name: entry for name, entry in linecache.cache.items() if not os.path.exists(name) and len(entry) == 4}
    file = Path(folder, "call")
    file.write_bytes(pickle.dumps((import_path(), pickle.dumps(partial(_call, call, sys.argv, cells)))))
    return Command((sys.executable, "-c", _START, str(file), *words), handles)


def _call(call: Callable[..., None], arguments: list[str], cells: dict[str, Any]) -> None:
    words = sys.argv[2:]
    sys.argv[:] = arguments
    linecache.cache.update(cells)
    call(*words)

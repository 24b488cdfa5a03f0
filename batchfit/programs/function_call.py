"""A function of ``batch_size`` as a program: it is written to a file, and this module is the command that calls it."""

import inspect
import linecache
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

import cloudpickle

from batchfit.core.errors import CannotSendError, InputError
from batchfit.programs.command import ACCUMULATION, SIZE, Command
from batchfit.report import programs as prose
from batchfit.runners.process.interpreter import import_path


def command_for(function: Callable[..., object], folder: str) -> Command:
    signature = inspect.signature(function)
    values = {name: word for word in (SIZE, ACCUMULATION) if (name := word.strip("{}")) in signature.parameters}
    words = [f"{name}={word}" for name, word in values.items()] + [f"={SIZE}"] * ("batch_size" not in values)
    try:
        signature.bind(*[0] * ("batch_size" not in values), **values)
    except TypeError as error:
        raise InputError(prose.WRONG_SIGNATURE.format(error=error)) from None
    try:
        pickled = cloudpickle.dumps((_torch_settings(), function))
    except Exception as error:
        raise CannotSendError(prose.FUNCTION_NOT_SENT.format(error=error)) from None
    # A notebook's cells are in no file.
    cells = {name: entry for name, entry in linecache.cache.items() if not os.path.exists(name) and len(entry) == 4}
    file = Path(folder, "function")
    file.write_bytes(pickle.dumps((import_path(), sys.argv, cells, pickled)))
    return Command((sys.executable, "-c", f"from {__name__} import call; call()", str(file), *words))


def call() -> None:
    file, *words = sys.argv[1:]
    sys.path[:], sys.argv[:], cells, pickled = pickle.loads(Path(file).read_bytes())
    linecache.cache.update(cells)
    settings, function = pickle.loads(pickled)
    if settings:
        settings.apply()
    values = {name: int(value) for name, _, value in (word.partition("=") for word in words)}
    function(*([values.pop("")] if "" in values else []), **values)


def _torch_settings() -> object:
    if "torch" not in sys.modules:
        return None
    from batchfit.runners.torch_settings import TorchSettings

    return TorchSettings.capture()

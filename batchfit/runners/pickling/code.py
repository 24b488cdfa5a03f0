"""Make the caller's code available in a child: modules loaded from files, and classes that have no module."""

import importlib
import importlib.util
import marshal
import pickle
import sys
import types
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any

import cloudpickle

ModuleFiles = dict[str, str | None]


class CodePickler(cloudpickle.Pickler):
    """Notes which modules the pickle will import."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, protocol=5)
        self.module_files: ModuleFiles = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, (type, types.FunctionType, types.ModuleType)):
            name = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
            if name and name != "__main__":
                self.module_files[name] = getattr(sys.modules.get(name), "__file__", None)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            # torch.backends.cudnn and torch's config modules are instances of module subclasses.
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file's name, which reports and tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if type(obj) is object and (home := self._home_of(obj)):
            return getattr, home
        return super().reducer_override(obj)

    def _home_of(self, sentinel: object) -> tuple[types.ModuleType, str] | None:
        """A library's ``SKIP = object()`` is compared by identity, so a copy of it would never match."""
        modules = (sys.modules[name] for name in self.module_files if name in sys.modules)
        return next(((m, name) for m in modules for name, value in vars(m).items() if value is sentinel), None)


class _ByFile:
    def __init__(self, files: ModuleFiles) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file and Path(file).is_file() else None


def adopt_callers_code(files: ModuleFiles) -> None:
    sys.meta_path.append(_ByFile(files))
    ForkingPickler.reducer_override = _by_value  # type: ignore[assignment]


def _by_value(pickler: object, obj: object) -> object:
    """DataLoader workers use plain pickle, which cannot find the classes that the caller's script defined."""
    if isinstance(obj, (type, types.FunctionType)) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
        return pickle.loads, (cloudpickle.dumps(obj),)
    return NotImplemented

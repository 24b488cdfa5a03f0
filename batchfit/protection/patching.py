"""Replace functions wherever they are known, now and in modules imported later. Outside a guard they are unchanged."""

import contextlib
import functools
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from batchfit.protection.overlay import Overlay

# Called as handler(overlay, original, *arguments), and listed by module, then by a pattern such as "Class:log_.*".
Handler = Callable[..., Any]
Handlers = dict[str, dict[str, Handler]]

_NEVER_PATCHED = (os.name, "_io", "_frozen_importlib_external", "importlib._bootstrap_external", "_sqlite3")
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class Scope(threading.local):
    whole_process: Overlay | None = None  # set on the class
    this_thread: Overlay | None = None


scope = Scope()


def active_overlay() -> Overlay | None:
    overlay = scope.this_thread
    return overlay if overlay and not overlay.has_ended else Scope.whole_process


class Patched:
    """Not a function, so that it stands in for built-ins, which do not bind, and for classes too."""

    def __init__(self, original: Any, handler: Handler, module: str, name: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._handler, self._address = original, handler, (module, name)

    def __call__(self, /, *arguments: object, **named: object) -> object:
        if (overlay := active_overlay()) is None:
            return self._original(*arguments, **named)
        return self._handler(overlay, self._original, *arguments, **named)

    def __get__(self, instance: object, owner: object = None) -> object:
        binds = instance is not None and isinstance(self._original, (FunctionType, MethodDescriptorType))
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._original)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: object) -> object:
        return self._original | other

    def __reduce__(self) -> tuple[object, ...]:
        return _by_name, self._address


def _by_name(module: str, name: str) -> object:
    return attrgetter(name)(importlib.import_module(module))


class Patches:
    def __init__(self, handlers: Handlers) -> None:
        self._handlers, self._users, self._lock = handlers, 0, threading.Lock()
        self._replaced: list[tuple[object, str, object, Patched]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                sys.meta_path.insert(0, self)
                self._patch([name for name in self._handlers if name in sys.modules])
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._remove()

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name not in self._handlers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if self._users and module.__name__ == name:
                    self._patch([name])

            spec.loader.exec_module = execute_and_patch
        return spec

    def _patch(self, modules: list[str]) -> None:
        patched: dict[int, Patched] = {}
        for module in modules:
            for pattern, handler in self._handlers[module].items():
                path, _, names = pattern.rpartition(":")
                owner = getattr(sys.modules[module], path, None) if path else sys.modules[module]
                for name, held in list(getattr(owner, "__dict__", {}).items()):
                    if re.fullmatch(names, name) and callable(original := getattr(owner, name)):
                        new = Patched(original, handler, module, f"{path}.{name}".lstrip("."))
                        self._replace(owner, name, held, patched.setdefault(id(original), new))
        # ``from os import remove`` has made other names for them. In Python 3.10, so has pathlib.
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
        for module, owner in [*sys.modules.copy().items(), ("", accessor)]:
            if module not in _NEVER_PATCHED and issubclass(type(owner), (ModuleType, type)):
                # Not ``vars``: a lazy module would take that as the moment to load.
                for name, held in list(object.__getattribute__(owner, "__dict__").items()):
                    if id(held) in patched:
                        self._replace(owner, name, held, patched[id(held)])

    def _replace(self, owner: object, name: str, held: Any, new: Patched) -> None:
        self._replaced.append((owner, name, held, new))
        setattr(owner, name, new)
        for functions in _CAPABILITIES:
            if held in functions:
                functions.add(new)

    def _remove(self) -> None:
        sys.meta_path.remove(self)
        while self._replaced:
            owner, name, held, new = self._replaced.pop()
            if vars(owner).get(name) is new:
                setattr(owner, name, held)
            for functions in _CAPABILITIES:
                functions.discard(new)

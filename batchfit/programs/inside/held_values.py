"""What the program's running functions hold, by names that are the same in each of its runs."""

import itertools
import os
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace

import torch

from batchfit.data.reachable import is_users
from batchfit.programs.inside.frames import outer_frames, variables_of

_DEPTH = 2  # as in ``trainer.data.texts``
_MOST_ENTRIES = 200  # a larger dict is data


def held_values(users_files: Container[str]) -> dict[str, object]:
    found: dict[int, tuple[str, object]] = {}
    for frame in outer_frames():
        if os.path.abspath(file := frame.f_code.co_filename) in users_files or file in users_files:
            with variables_of(frame) as variables:
                named = {**frame.f_globals, **variables}
            for name, value in _with_parts("", named, _DEPTH):
                found.setdefault(id(value), (name, value))
    return dict(found.values())


def names_of_models(held: Mapping[str, object]) -> set[str]:
    """The last part of each name under which a module with parameters is held, or lies in another."""
    modules = {name: value for name, value in held.items() if issubclass(type(value), torch.nn.Module)}
    named = (part for name, module in modules.items() for part in torch.nn.Module.named_modules(module, prefix=name))  # type: ignore[arg-type]
    names = {name.rpartition(".")[2] for name, module in named if next(module.parameters(), None) is not None}
    return names - set(dir(torch.Tensor))  # ``gradient.norm()`` is no call of a layer


def _with_parts(prefix: str, named: dict[str, object], depth: int) -> Iterator[tuple[str, object]]:
    for name, value in named.items():
        if not isinstance(name, str) or name.startswith("__") or isinstance(value, type):
            continue
        yield prefix + name, value
        is_record = type(value) is SimpleNamespace or is_users(value)
        parts = getattr(value, "__dict__", None) if is_record else value
        if depth and type(parts) is dict:
            yield from _with_parts(f"{prefix}{name}.", dict(itertools.islice(parts.items(), _MOST_ENTRIES)), depth - 1)

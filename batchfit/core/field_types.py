"""Check a record that was read from a file against the types of its fields."""

import dataclasses
import functools
import types
import typing
from typing import Any

_COUNTS = ("batch_size", "accumulation_steps", "world_size")  # the ends of their names
_NOT_FINITE = ("inf", "-inf", "nan")  # as JSON holds them
_kinds: Any = functools.cache(typing.get_type_hints)


def check_fields(record: Any) -> None:
    """Raises ``ValueError``, with the name of the first field that is wrong."""
    kinds = _kinds(type(record))
    for name in (field.name for field in dataclasses.fields(record) if "as_written" not in field.metadata):
        value = getattr(record, name)
        if not _is_of(value, kinds[name]):
            raise ValueError(f"{name} cannot be {value!r:.40}")
        if name.endswith(_COUNTS) and value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def _is_of(value: Any, kind: Any) -> bool:
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(_is_of(value, part) for part in parts)
    if origin in (list, tuple):
        return isinstance(value, (list, tuple)) and all(_is_of(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_is_of(item, parts[1]) for item in value.values())
    if kind in (int, float):
        return type(value) in (int, float) or (kind is float and value in _NOT_FINITE)
    if kind is not Any and not isinstance(value, kind):
        return False
    if dataclasses.is_dataclass(kind):
        check_fields(value)
    return True

"""The shapes of an operator's results. PyTorch's meta kernels are slow, so each answer is remembered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from batchfit._compat.dispatch import Operator, schema_of
from batchfit.estimates.tracing.memory import is_meta

META = torch.device("meta")
_MOST_REMEMBERED = 200_000  # it only saves time, and must not grow with the run


@dataclass(frozen=True)
class Traits:
    is_view: bool
    written: tuple[tuple[int, str], ...]  # the position and the name of each argument that it changes
    writes_values_only: bool  # and returns nothing new
    returns_nothing: bool
    is_random: bool
    is_foreach: bool
    reads_shape_only: bool


@cache
def traits_of(operator: Operator) -> Traits:
    schema = schema_of(operator)
    name = operator.overloadpacket.__name__
    aliased = [(index, one) for index, one in enumerate(schema.arguments) if one.alias_info]
    written = tuple((index, one.name) for index, one in aliased if one.alias_info and one.alias_info.is_write)
    changes_shape = torch.Tag.inplace_view in operator.tags or name.startswith(("set_", "resize"))
    return Traits(
        is_view=(bool(aliased) and not written) or name.lstrip("_").startswith(("unsafe_view", "unsafe_split")),
        written=written,
        writes_values_only=bool(written) and name.endswith("_") and not changes_shape and len(schema.returns) < 2,
        returns_nothing=not schema.returns,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_foreach="foreach" in name.split("_"),
        reads_shape_only=name.split("_")[-1] == "like" or name.startswith("new_"),
    )


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device = META) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype)


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)  # type: ignore[arg-type]
    return found


def mapped(function: Callable[[Any], object], value: Any, kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(function, item, kind) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([mapped(function, item, kind) for item in value])
    return value


_remembered: dict[object, Any] = {}


def empty_results(operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    # Optimizers pass new numbers at every step, and no shape follows them.
    key = operator, _key((*arguments, *named.items()), traits_of(operator).is_foreach)
    try:
        layouts = _remembered[key]
    except KeyError:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        layouts = _remembered[key] = _layouts(operator, arguments, named)
    except TypeError:  # an argument cannot be hashed
        layouts = _layouts(operator, arguments, named)
    return mapped(Layout.empty, layouts, Layout)


def _key(values: Iterable[Any], ignores_floats: bool) -> tuple[object, ...]:
    parts: list[object] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            parts.append(_key(value, ignores_floats))
        else:
            parts.append(float if ignores_floats and type(value) is float else (type(value), value))
    return tuple(parts)


def _layouts(operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    # Bare copies, so that the kernel sees meta tensors, and not the device that they pose as.
    arguments, named = mapped(lambda t: layout_of(t).empty() if is_meta(t) or t.dim() else t, (arguments, named))
    return mapped(layout_of, operator(*arguments, **named))

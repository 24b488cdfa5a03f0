"""Batches of any form: tensors, tuples, dicts, dataclasses and objects with ``.to``."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from batchfit._compat.tensors import local_part, stored_count
from batchfit.data.numpy_if_present import NumpyArray, NumpyScalar

Shape = tuple[int, ...]
Axis = tuple[str, int]  # a field's name, and one of its axes
WHOLE = ("", -2)  # stands for all fields together, among the keys that ``extents`` gives

_DEEPEST = 6  # of a sample's nesting; it may refer to itself
# Items of a longer sequence are instances of one field, not fields of their own.
MOST_FIELDS = 8
_SCALARS = (int, float, bool, type(None), NumpyScalar)


def leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Every tensor, array, string, image and sequence inside, with the name of its field."""
    if isinstance(value, (torch.Tensor, NumpyArray, str, bytes)):
        yield path, value
    elif isinstance(value, _SCALARS) or depth > _DEEPEST:
        return
    elif isinstance(value, (list, tuple)):
        is_record = len(value) <= MOST_FIELDS
        is_flat = bool(value) and all(isinstance(item, _SCALARS) for item in value[:MOST_FIELDS])
        if isinstance(value, list) or not is_record or is_flat:
            yield path, value
        if not is_flat:
            for index, item in enumerate(value):
                yield from leaves(item, f"{path}[{index if is_record else ''}]", depth + 1)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else str(key), depth + 1)
    elif hasattr(value, "getbands") and hasattr(value, "size"):  # a PIL image
        yield path, value
    elif isinstance(value, torch.nn.Module):
        # Some projects make their samples and batches modules, for the sake of ``.to``.
        yield from leaves(module_fields(value), path, depth + 1)
    elif not isinstance(value, type):
        yield from leaves(attributes(value), path, depth + 1)


def module_fields(module: torch.nn.Module) -> dict[str, object]:
    public = {name: item for name, item in vars(module).items() if not name.startswith("_")}
    return {**public, **dict(module.named_buffers(recurse=False)), **dict(module.named_children())}


def attributes(value: object) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__dict__"):
        return vars(value)
    return {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}


def shape_of(leaf: Any) -> Shape:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_nested:
            return (leaf.numel(),)
        return tuple(leaf.shape) if leaf.layout == torch.strided else (stored_count(leaf),)
    if isinstance(leaf, NumpyArray):
        return tuple(leaf.shape)
    return tuple(leaf.size) if hasattr(leaf, "getbands") else (len(leaf),)


def extents(value: object) -> tuple[dict[Axis, int], int]:
    """Each field's length along each axis (axis -1 is its element count), and the count over all fields."""
    lengths: dict[Axis, int] = {}
    weight = 0
    for path, leaf in leaves(value):
        shape = shape_of(leaf)
        weight += (elements := math.prod(shape))
        for axis, length in enumerate((elements, *shape), start=-1):
            if length > lengths.get((path, axis), -1):
                lengths[path, axis] = length
    return lengths, weight


def measures(lengths: dict[Axis, int], weight: int, has_fixed_size: bool) -> dict[Axis, int]:
    """Of a batch's extents, those by which it may be the worst.

    Under a budget of tokens all weigh about the same, and attention costs the weight times the length.
    """
    totals = {axis: length for axis, length in lengths.items() if axis[1] < 0} | {WHOLE: weight}
    if has_fixed_size:
        return totals
    return totals | {axis: length * lengths[axis[0], -1] for axis, length in lengths.items() if axis[1] >= 0}


def plain_signature(sample: Any) -> Hashable | None:
    """Equal for samples of equal extents, and far quicker to get. None unless it is a flat record of tensors."""
    kind = type(sample)
    if kind is not dict and kind is not tuple:
        return None
    shapes: list[object] = [tuple(sample) if kind is dict else None]
    for item in sample.values() if kind is dict else sample:
        is_dense = type(item) is torch.Tensor and item.layout is torch.strided and not item.is_nested
        if is_dense or type(item) is NumpyArray:
            shapes.append(item.shape)
        elif type(item) is int or type(item) is float:
            shapes.append(None)
        else:
            return None
    return tuple(shapes)


def describe_shapes(value: object) -> str:
    shapes = list({path: list(shape_of(leaf)) for path, leaf in leaves(value)}.items())[:MOST_FIELDS]
    return ", ".join(f"{path}: {shape}" if path else str(shape) for path, shape in shapes) or "no tensors"


def tensors(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    parts = (local_part(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    return sum(part.numel() * part.element_size() for part in parts)


def map_children(function: Callable[[object], object], value: object) -> object:
    """A container of the same type, with the function applied to what it holds. The original is untouched."""
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = function(item)
        return mapped
    if isinstance(value, Mapping):
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(function, value))  # type: ignore[arg-type]
    if isinstance(value, (list, tuple)):
        return type(value)([function(item) for item in value])
    record = copy.copy(value)
    for name, item in attributes(value).items():
        object.__setattr__(record, name, function(item))
    return record


def move(batch: Any, device: torch.device, float_dtype: torch.dtype | None = None) -> object:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, float_dtype if float_dtype and batch.is_floating_point() else batch.dtype)
    if callable(getattr(batch, "to", None)) and not (float_dtype and isinstance(batch, Mapping)):
        # Some move in place, and the original may be the dataset's own sample.
        duplicate = copy.copy(batch)
        moved = duplicate.to(device)
        moved = duplicate if moved is None else moved
        if float_dtype is None:
            return moved
        return map_children(lambda item: move(item, device, float_dtype), moved)
    if isinstance(batch, (Mapping, list, tuple)) or dataclasses.is_dataclass(batch):
        return map_children(lambda item: move(item, device, float_dtype), batch)
    return batch

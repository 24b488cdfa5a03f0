"""The lines that leave out the longest 1% of the samples."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, TensorDataset

from batchfit.advice.change import Change
from batchfit.core.records import ChangeName
from batchfit.data import batches, loaders
from batchfit.report import advice_text as prose

_SHARE = 0.01  # of the samples, as the change's name says
_DEEPEST = 4  # of a sample's nesting; it may refer to itself
_REREAD = 32  # samples, to see whether their lengths are drawn at random
_SECONDS = 20.0  # unless the user gives more; no size depends on it, so it does not get the scan's minutes
_IMPORTS = ("from torch.utils.data import DataLoader, Subset",)
_SELECTION = "kept = [index for index in range(len(loader.dataset)) if is_short(loader.dataset[index])]"
_LOADER_OPTIONS = {
    "drop_last": False,
    "num_workers": 0,
    "pin_memory": False,
    "persistent_workers": False,
    "timeout": 0,
}


def cutting(loader: object, seconds: float | None, can_replace: bool) -> Change | None:
    """None where lengths do not vary, or are no property of the sample. ``can_replace`` is about the loader."""
    if not loaders.collates_samples(loader) or type(dataset := loader.dataset) is TensorDataset:
        return None
    is_stream = isinstance(dataset, IterableDataset)
    if (first := next(_samples(dataset), None)) is None or not (fields := dict(_fields(first, "sample"))):
        return None
    measure = eval(f"lambda sample: [{', '.join(fields)}]")  # the very expressions that are printed
    seconds = seconds or _SECONDS
    lengths, is_whole = _read(dataset, measure, seconds)
    if not is_stream and list(map(measure, itertools.islice(_samples(dataset), _REREAD))) != lengths[:_REREAD].tolist():
        return None
    if not (columns := _varying(fields, lengths)):
        return None
    most = int(_SHARE * len(lengths)) or int(not is_whole)
    limits = _limits(list(columns.values()), most)
    is_short = _within(list(columns.values()), limits)
    if is_short.all():
        return None

    tests = [
        f"{name} <= {limit}"
        for (name, column), limit in zip(columns.items(), limits, strict=True)
        if limit < column.max()
    ]
    test = f"def is_short(sample):\n    return {' and '.join(tests)}\n\n"
    cost = prose.SAMPLES_LEFT_OUT.format(count=int((~is_short).sum()), whole=len(lengths))
    change = Change(ChangeName.CUTTING, cost if is_whole else prose.SOME_LEFT_OUT)
    if is_stream or not can_replace or not _is_rebuildable(loader):
        return replace(change, selection_code=f"{test}# {prose.SKIP_THE_OTHERS}", obstacle=prose.CANNOT_REBUILD)
    return replace(
        change,
        imports=_IMPORTS,
        selection_code=test + _SELECTION,
        kept=tuple(np.flatnonzero(is_short).tolist()),
        loader_code=_loader_code(loader),
        obstacle="" if is_whole else prose.TOO_SLOW_TO_READ.format(seconds=seconds),
    )


def _samples(dataset: Any) -> Iterator[object]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    return (dataset[index] for index in range(len(dataset)))


def _read(dataset: object, measure: Callable[[object], list[int]], seconds: float) -> tuple[np.ndarray, bool]:
    """A row of lengths for each sample, and whether there was time for all."""
    deadline = time.monotonic() + seconds
    rows = list[list[int]]()
    for sample in _samples(dataset):
        if time.monotonic() > deadline and len(rows) >= _REREAD:
            return np.array(rows), False
        rows.append(measure(sample))
    return np.array(rows), True


def _fields(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, bool]]:
    """An expression for each length within a sample, and whether it is that of a text."""
    if isinstance(value, (str, bytes)):
        yield f"len({path})", True
    elif isinstance(value, (torch.Tensor, np.ndarray)):
        whole = f"{path}.size" if isinstance(value, np.ndarray) else f"{path}.numel()"
        yield (f"len({path})" if value.ndim == 1 else whole), False
    elif hasattr(value, "getbands"):  # a PIL image
        yield f"{path}.width * {path}.height", False
    elif isinstance(value, (list, tuple)) and not _is_record(value):
        yield f"len({path})", False
    elif depth < _DEEPEST:
        for step, item in _items(value):
            yield from _fields(item, path + step, depth + 1)


def _is_record(value: list[object] | tuple[object, ...]) -> bool:
    if isinstance(value, list) and len(set(map(type, value))) <= 1 and not batches.tensors(value):
        return False
    return len(value) <= batches.MOST_FIELDS


def _items(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items() if type(key) in (str, int)]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    named = batches.attributes(value).items()
    return [(f".{name}", item) for name, item in named if name.isidentifier() and not name.startswith("_")]


def _varying(fields: dict[str, bool], lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Fields that always agree count once. Beside tensors whose lengths vary, a text is only a name or their source."""
    varying = {name: column for name, column in zip(fields, lengths.T, strict=True) if column.min() < column.max()}
    names = [name for name in varying if not fields[name]] or list(varying)
    distinct: dict[bytes, str] = {}
    for name in names:
        distinct.setdefault(varying[name].tobytes(), name)
    return {name: varying[name] for name in distinct.values()}


def _limits(columns: list[np.ndarray], most: int) -> list[int]:
    """The lowest, at the same rank in every field, that together leave out no more than ``most`` samples."""
    descending = [np.sort(column)[::-1] for column in columns]
    low = 0
    high = most
    while low < high:
        middle = (low + high + 1) // 2
        left_out = (~_within(columns, [column[middle] for column in descending])).sum()
        low, high = (middle, high) if left_out <= most else (low, middle - 1)
    return [int(column[low]) for column in descending]


def _within(columns: list[np.ndarray], limits: list[int]) -> np.ndarray:
    return np.all([column <= limit for column, limit in zip(columns, limits, strict=True)], axis=0)


def _is_rebuildable(loader: DataLoader) -> bool:
    """Other samplers hold indices, weights or ranks that belong to the whole dataset. A batch sampler would be lost."""
    sampler = loaders.sampler_of(loader)
    is_simple = type(sampler) in (RandomSampler, SequentialSampler) and loader.batch_size is not None
    return type(loader) is DataLoader and is_simple and loaders.length_of(sampler) == loaders.length_of(loader.dataset)


def _loader_code(loader: DataLoader) -> str:
    options = ["shuffle=True"] if isinstance(loaders.sampler_of(loader), RandomSampler) else []
    options += [
        f"{name}={value!r}" for name, usual in _LOADER_OPTIONS.items() if (value := getattr(loader, name)) != usual
    ]
    if loader.prefetch_factor not in (None, 2):
        options.append(f"prefetch_factor={loader.prefetch_factor}")
    passed_on = ("collate_fn", "worker_init_fn", "multiprocessing_context", "generator")
    options += [f"{name}=loader.{name}" for name in passed_on if getattr(loader, name) is not None]
    arguments = ["Subset(loader.dataset, kept)", "loader.batch_size", *options]
    line = f"loader = DataLoader({', '.join(arguments)})"
    return line if len(line) <= 112 else "loader = DataLoader(\n" + "".join(f"    {one},\n" for one in arguments) + ")"

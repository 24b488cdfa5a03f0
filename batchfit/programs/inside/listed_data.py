"""Samples that a loop takes from plain lists or datasets, by slices or at random.

For one turn, the data holds the worst batch over and over, so the loop makes that batch wherever it reads.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchfit.data import batches
from batchfit.data.numpy_if_present import NumpyArray
from batchfit.data.reader import load_samples
from batchfit.programs.inside import indexed_data, length_arrays
from batchfit.programs.inside.loaders import Loaders
from batchfit.recording.loops import Loop, Pass

_Layout = Callable[[], contextlib.AbstractContextManager[None]]
_LEAST_SAMPLES = 64
_LEAST_HIDDEN_SAMPLES = 1000  # a smaller dict or tuple may be a model's weights
_DRAWS_FOR_EACH = 8  # champion; a batch then lacks a given one less than once in a thousand


class _Rows:
    """Lists of one length, such as texts and their labels, as one dataset."""

    def __init__(self, columns: list[list[object]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[object, ...]:
        return tuple(column[index] for column in self.columns)

    @contextlib.contextmanager
    def filled_with(self, rows: list[Any]) -> Iterator[None]:
        set_aside = [column[:] for column in self.columns]
        for column, items in zip(self.columns, zip(*rows, strict=True), strict=True):
            column[:] = itertools.islice(itertools.cycle(items), len(column))
        try:
            yield
        finally:
            for column, own in zip(self.columns, set_aside, strict=True):
                column[:] = own


class ListedData:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._steering = loaders.steering
        # By loop and data, what lays out each of the worst batches.
        self._worst: dict[Loop, list[list[_Layout]]] = defaultdict(list)
        self._reads: dict[Loop, list[tuple[object, list[object]]]] = {}  # each dataset's keys, in the second turn
        self._changes = contextlib.ExitStack()

    def find(self, run: Pass, held: Mapping[str, object]) -> None:
        """After the loop's first turn."""
        loop = run.loop
        size = self._steering.recording.request.size
        by_length: dict[int, list[list[object]]] = defaultdict(list)
        for value in held.values():
            if type(value) is list and len(value) >= _LEAST_SAMPLES and not _are_keys(value, held):
                by_length[len(value)].append(value)
        sliced = [length for length in by_length if _is_sliced(run, length, size)]
        for length in sliced or by_length:
            # Strings that are not sliced are as likely a vocabulary, and are not worth a scan.
            if any(_has_extent(column[0], counts_text=bool(sliced)) for column in by_length[length]):
                self._scan(loop, _Rows(by_length[length]))
        self._find_lengths(run, list(held.values()))
        if not self._worst[loop] and loop.trains and self._steering.recording.spread_of(loop):
            lengths = [len(value) for value in held.values() if _may_hold_samples(value)]  # type: ignore[arg-type]
            loop.hides_data |= bool(lengths)
            loop.draws_samples = bool(lengths) and not any(_is_sliced(run, length, size) for length in lengths)
        if not (self._worst[loop] or sliced or any(inner.trains for inner in loop.inner)):
            datasets = (value for value in held.values() if indexed_data.is_indexed_in_python(value, _LEAST_SAMPLES))
            self._reads[loop] = [(dataset, []) for dataset in datasets]

    def begin_turn(self, loop: Loop, kind: int) -> None:
        for dataset, keys in self._reads.get(loop, ()):
            self._changes.enter_context(indexed_data.watching(dataset, keys))
        for layouts in self._worst[loop] if kind >= 0 else ():
            self._changes.enter_context(layouts[kind % len(layouts)]())

    def end_turn(self, run: Pass) -> None:
        loop = run.loop
        reads = self._reads.pop(loop, ()) if run.index >= 0 else ()
        if reads or self._worst[loop]:
            self._changes.close()
        for dataset, keys in reads if not run.has_other_batches else ():
            if any(not isinstance(key, str) for key in keys):
                self._scan(loop, dataset, can_lay_out=all(map(indexed_data.is_position, keys)))

    def _find_lengths(self, run: Pass, values: list[Any]) -> None:
        """An array beside the data has a row for each sample, as does the order that the loop slices."""
        size = self._steering.recording.request.size
        columns = [one for one in values if type(one) is list or (type(one) in (torch.Tensor, NumpyArray) and one.ndim)]
        rows = Counter(map(len, columns))
        for column in columns:
            is_beside_data = rows[len(column)] > 1 or _is_sliced(run, len(column), size)
            if is_beside_data and len(column) >= _LEAST_SAMPLES and length_arrays.has_rare_top(column):
                self._add_layouts(run.loop, [partial(length_arrays.filled_with_top, column)])

    def _add_layouts(self, loop: Loop, layouts: list[_Layout]) -> None:
        self._worst[loop].append(layouts)
        self._steering.set_worst_count(loop, max(map(len, self._worst[loop])))

    def _scan(self, loop: Loop, data: Any, can_lay_out: bool = True) -> None:
        size = self._steering.recording.request.size
        loader: DataLoader = DataLoader(data, size, shuffle=True, collate_fn=list)
        scan = self._loaders.scan_for(loop, loader)
        if scan is None or scan.heaviest is None or not len(scan.weights):
            return
        if not can_lay_out:
            loop.hides_data = True
            return
        size = min(size, len(data))
        champions = scan.heaviest.distinct_champions()
        each_alone = [[saved] for saved in champions]
        if self._steering.recording.request.scouts:  # as small batches are
            groups = each_alone
        elif self._steering.has_rows_for_samples:
            # With no fillers, among which a loop that draws at random would miss a champion in every third batch.
            groups = [champions] if size >= _DRAWS_FOR_EACH * len(champions) else [champions, *each_alone]
        else:
            groups = scan.heaviest.worst_batches(size, scan.heaviest_total(size))
        layouts: list[_Layout]
        if isinstance(data, _Rows):
            distinct = {id(saved): saved for group in groups for saved in group}
            loaded = dict(zip(distinct, load_samples(loader, list(distinct.values())), strict=True))
            layouts = [partial(data.filled_with, [loaded[id(saved)] for saved in group]) for group in groups]
        else:
            layouts = [partial(indexed_data.redirected, data, [saved.key for saved in group]) for group in groups]
        self._add_layouts(loop, layouts)


def _is_sliced(run: Pass, length: int, size: int) -> bool:
    return run.length is not None and abs(run.length * size - length) < size


def _are_keys(items: list[object], held: Mapping[str, Any]) -> bool:
    tables = (value for value in held.values() if type(value) is dict and _may_hold_samples(value))
    return isinstance(items[0], str) and any(items[0] in table for table in tables)


def _may_hold_samples(value: Any) -> bool:
    """In a form in which no worst batch can be laid out."""
    is_table = any(kind.__name__ in ("DataFrame", "Series") for kind in type(value).__mro__)
    is_array = type(value) in (torch.Tensor, NumpyArray) and value.ndim == 1
    if not (is_table or is_array or type(value) in (tuple, dict)) or len(value) < _LEAST_HIDDEN_SAMPLES:
        return False
    if is_table or length_arrays.are_offsets(value):
        return True
    if is_array and not (type(value) is NumpyArray and value.dtype.kind == "O"):
        return False
    return _has_extent(next(iter(value.values() if type(value) is dict else value)), counts_text=False)


def _has_extent(sample: object, counts_text: bool) -> bool:
    is_model = isinstance(sample, (torch.nn.Module, torch.nn.Parameter))
    return not is_model and any(counts_text or not isinstance(leaf, str) for _, leaf in batches.leaves(sample))

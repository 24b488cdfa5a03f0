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

from batchfit.data.numpy_if_present import NumpyArray
from batchfit.data.reader import load_samples
from batchfit.programs.inside import containers, indexed_data, length_arrays
from batchfit.programs.inside.cursors import Cursors
from batchfit.programs.inside.iterator_parts import parts_of
from batchfit.programs.inside.known_data import KnownData
from batchfit.programs.inside.loaders import Loaders
from batchfit.recording.loops import Loop, Pass

_Layout = Callable[[], contextlib.AbstractContextManager[None]]
_LEAST_SAMPLES = 64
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
        self._cursors: dict[Loop, Cursors] = {}
        self._known = KnownData()
        self._laid_out = KnownData()  # the part of it whose samples vary

    def find(self, run: Pass, held: Mapping[str, Any]) -> None:
        """After the loop's first turn."""
        loop = run.loop
        self._cursors[loop] = Cursors(held, self._steering.foresight.counters.move_in)
        if not run.is_fed:
            self._find_samples(run, held)
        self._drop_cursors_in_known_data()

    def is_laid_out_for(self, reader: object) -> bool:
        return self._laid_out.is_read_by(reader)

    def note_served(self, source: object) -> None:
        self._known.add_served(source)
        self._drop_cursors_in_known_data()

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
        for dataset, keys in reads if not run.is_fed else ():
            if any(not isinstance(key, str) for key in keys):
                self._scan(loop, dataset, can_lay_out=all(map(indexed_data.is_position, keys)))
                self._known.add_files_of(dataset)
                self._drop_cursors_in_known_data()
        if cursors := self._cursors.get(loop):
            # What ``next`` takes from is served from the second turn on, and something else may move between passes.
            cursors.look(counts_moves=run.index > 1 and run.is_open and not run.has_other_batches)
            loop.reads_on_through = cursors.read_on

    def _drop_cursors_in_known_data(self) -> None:
        for loop, cursors in self._cursors.items():
            cursors.drop(self._known.is_read_by)
            loop.reads_on_through = cursors.read_on

    def _find_samples(self, run: Pass, held: Mapping[str, Any]) -> None:
        loop = run.loop
        by_id: dict[int, Any] = {id(part): part for value in held.values() for part in (value, *parts_of(value))}
        values = list(by_id.values())
        has_sliced_list = self._find_lists(run, values)
        self._find_lengths(run, values)
        if loop.trains and not self._worst[loop] and (spread := self._steering.recording.spread_of(loop)):
            lengths = [len(value) for value in values if containers.may_hide_samples(value)]
            # Inputs that vary may come from data, wherever that is kept, and a draw may only choose among it.
            loop.hides_data |= bool(lengths) or spread.inputs_vary
            loop.draws_samples = bool(lengths) and not any(self._is_sliced(run, length) for length in lengths)
        if not (has_sliced_list or any(inner.trains for inner in loop.inner)):
            datasets = (value for value in values if indexed_data.is_indexed_in_python(value, _LEAST_SAMPLES))
            self._reads[loop] = [(one, []) for one in datasets if not (self._worst[loop] and self.is_laid_out_for(one))]

    def _find_lists(self, run: Pass, values: list[Any]) -> bool:
        """True if the loop slices one of them."""
        by_length: dict[int, list[list[object]]] = defaultdict(list)
        for value in values:
            if type(value) is list and len(value) >= _LEAST_SAMPLES and not containers.are_keys(value, values):
                by_length[len(value)].append(value)
        sliced = [length for length in by_length if self._is_sliced(run, length)]
        for length in sliced or by_length:
            # Strings that are not sliced are as likely a vocabulary, and are not worth a scan.
            if any(containers.has_extent(column[0], counts_text=bool(sliced)) for column in by_length[length]):
                self._scan(run.loop, _Rows(by_length[length]))
        return bool(sliced)

    def _find_lengths(self, run: Pass, values: list[Any]) -> None:
        """An array beside the data has a row for each sample, as does the order that the loop slices."""
        columns = [one for one in values if type(one) is list or (type(one) in (torch.Tensor, NumpyArray) and one.ndim)]
        rows = Counter(map(len, columns))
        for column in columns:
            is_beside_data = rows[len(column)] > 1 or self._is_sliced(run, len(column))
            if is_beside_data and len(column) >= _LEAST_SAMPLES and length_arrays.has_rare_top(column):
                self._add_layouts(run.loop, len(column), [partial(length_arrays.filled_with_top, column)])

    def _add_layouts(self, loop: Loop, count: int, layouts: list[_Layout]) -> None:
        self._known.add_samples(count)
        self._laid_out.add_samples(count)
        self._worst[loop].append(layouts)
        self._steering.set_worst_count(loop, max(map(len, self._worst[loop])))

    def _scan(self, loop: Loop, data: Any, can_lay_out: bool = True) -> None:
        size = self._steering.recording.request.size
        loader: DataLoader = DataLoader(data, size, shuffle=True, collate_fn=list)
        scan = self._loaders.scan_for(loop, loader, is_indexed=not isinstance(data, _Rows))
        if scan:
            self._known.add_samples(len(data))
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
        self._add_layouts(loop, len(data), layouts)

    def _is_sliced(self, run: Pass, length: int) -> bool:
        size = self._steering.recording.request.size
        return run.length is not None and abs(run.length * size - length) < size

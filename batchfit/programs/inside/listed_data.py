"""Samples that a loop takes from plain lists or datasets, by slices or at random.

For one turn, the data holds the worst batch over and over, so the loop makes that batch wherever it reads.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from batchfit.data.numpy_if_present import NumpyArray
from batchfit.data.reader import load_samples
from batchfit.data.scan import Scan
from batchfit.programs.inside import containers, indexed_data, length_arrays
from batchfit.programs.inside.cursors import Cursors
from batchfit.programs.inside.feed import Feed
from batchfit.programs.inside.iterator_parts import parts_of
from batchfit.programs.inside.known_data import KnownData
from batchfit.programs.inside.listed_rows import Rows
from batchfit.programs.inside.loaders import Loaders
from batchfit.recording.loops import Loop, Pass

_Layout = Callable[[], contextlib.AbstractContextManager[None]]
_LEAST_SAMPLES = 64
_LEAST_TURNS = 64  # a shorter pass that slices nothing goes through one step's micro-batches
_DRAWS_FOR_EACH = 8  # champion; a batch then lacks a given one less than once in a thousand
_SIDE_SHARE = 0.5  # of the samples that cannot be chosen; a shorter list is rather held out from them
_MOST_SLICED = 2  # that are kept alive, as for a function that goes through training and validation data in turn


@dataclass
class _Found:
    data: Any
    layouts: list[_Layout]  # each lays out one of its worst batches
    fingerprint: object = None


@dataclass
class _OwnData:
    """Of one loop."""

    cursors: Cursors
    sliced: list[_Found] = field(default_factory=list)  # by its passes, the latest last
    others: list[_Found] = field(default_factory=list)
    feed: Feed | None = None  # of the first that was found, and of all that later passes bring
    reads: list[tuple[object, list[object]]] = field(default_factory=list)  # each dataset's keys, in the next turn

    @property
    def found(self) -> list[_Found]:
        return self.sliced + self.others

    @property
    def worst(self) -> list[list[_Layout]]:
        return [found.layouts for found in self.found if found.layouts]


class ListedData:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._steering = loaders.steering
        self._by_loop: dict[Loop, _OwnData] = {}
        self._changes = contextlib.ExitStack()
        self._known = KnownData()
        self._laid_out = KnownData()  # the part of it whose samples vary

    def find(self, run: Pass, held: Mapping[str, Any]) -> None:
        """After the loop's first turn."""
        self._by_loop[run.loop] = _OwnData(Cursors(held, self._steering.foresight.counters.move_in))
        if not run.is_fed:
            self._find_samples(run, _values_in(held))
        self._drop_cursors_in_known_data()

    def find_again(self, run: Pass, held: Callable[[], Mapping[str, Any]]) -> None:
        """As a later pass begins, which may have other data."""
        own = self._by_loop.get(run.loop)
        is_long = (run.length or 0) >= _LEAST_TURNS
        if not (own and (own.sliced or (own.others and is_long))):
            return
        values = _values_in(held())
        # By now the program also holds its logs, such as a list of losses.
        has_sliced_list = self._find_lists(run, values, lambda rows: not own.sliced and rows.vary)
        known = {id(found.data) for found in own.found}
        datasets = [] if has_sliced_list else self._datasets_among(run, values)
        own.reads = [(dataset, []) for dataset in datasets if id(dataset) not in known]

    def is_laid_out_for(self, reader: object) -> bool:
        return self._laid_out.is_read_by(reader)

    def note_served(self, source: object) -> None:
        self._known.add_served(source)
        self._drop_cursors_in_known_data()

    def begin_turn(self, loop: Loop, kind: int) -> None:
        if not (own := self._by_loop.get(loop)):
            return
        for dataset, keys in own.reads:
            self._changes.enter_context(indexed_data.watching(dataset, keys))
        for layouts in own.worst if kind >= 0 else ():
            self._changes.enter_context(layouts[kind % len(layouts)]())

    def end_turn(self, run: Pass) -> None:
        if not (own := self._by_loop.get(run.loop)) or run.index < 0:
            return
        if own.reads or own.worst:
            self._changes.close()
        for dataset, keys in own.reads if not run.has_other_batches else ():  # a loader may have read it
            if any(not isinstance(key, str) for key in keys):
                self._scan(run, dataset, can_lay_out=all(map(indexed_data.is_position, keys)))
                self._known.add_files_of(dataset)
                self._drop_cursors_in_known_data()
        own.reads = [(dataset, []) for dataset, _ in own.reads if run.has_other_batches and not run.is_fed]
        # What ``next`` takes from is served from the second turn on, and something else may move between passes.
        own.cursors.look(counts_moves=run.index > 1 and run.is_open and not run.has_other_batches)
        run.loop.reads_on_through = own.cursors.read_on

    def _drop_cursors_in_known_data(self) -> None:
        for loop, own in self._by_loop.items():
            own.cursors.drop(self._known.is_read_by)
            loop.reads_on_through = own.cursors.read_on

    def _find_samples(self, run: Pass, values: list[Any]) -> None:
        loop = run.loop
        own = self._by_loop[loop]
        hidden = [value for value in values if containers.may_hide_samples(value)]
        most_hidden = max(map(len, filter(containers.may_vary, hidden)), default=0) if loop.trains else 0
        has_sliced_list = self._find_lists(run, values, lambda rows: len(rows) >= _SIDE_SHARE * most_hidden)
        self._find_lengths(run, values)
        if loop.trains and not own.worst and (spread := self._steering.recording.spread_of(loop)):
            # Inputs that vary may come from data, wherever that is kept, and a draw may only choose among it.
            loop.hides_data |= bool(hidden) or spread.inputs_vary
            loop.draws_samples = bool(hidden) and not any(self._is_sliced(run, len(one)) for one in hidden)
        if not (has_sliced_list or any(inner.trains for inner in loop.inner)):
            own.reads = [(dataset, []) for dataset in self._datasets_among(run, values)]

    def _datasets_among(self, run: Pass, values: list[Any]) -> list[Any]:
        """But for those whose samples are in a list that is laid out."""
        datasets = (value for value in values if indexed_data.is_indexed_in_python(value, _LEAST_SAMPLES))
        own = self._by_loop[run.loop]
        has_lists = any(found.layouts and isinstance(found.data, Rows) for found in own.found)
        return [dataset for dataset in datasets if not (has_lists and self.is_laid_out_for(dataset))]

    def _find_lists(self, run: Pass, values: list[Any], may_draw_from: Callable[[Rows], bool]) -> bool:
        """True if the loop slices one of them."""
        found = _rows_among(values)
        sliced = [rows for rows in found if self._is_sliced(run, len(rows))]
        own = self._by_loop[run.loop]
        for rows in sliced or filter(may_draw_from, found):
            fingerprint = rows.fingerprint()
            if same := [known for known in own.found if known.fingerprint == fingerprint]:
                same[0].data.columns = rows.columns  # they may be a shuffled copy
            # Strings that are not sliced are as likely a vocabulary, and are not worth a scan.
            elif any(containers.has_extent(sample, counts_text=bool(sliced)) for sample in rows[0]):
                self._scan(run, rows, fingerprint=fingerprint)
        return bool(sliced)

    def _find_lengths(self, run: Pass, values: list[Any]) -> None:
        """An array beside the data has a row for each sample, as does the order that the loop slices."""
        columns = [one for one in values if type(one) is list or (type(one) in (torch.Tensor, NumpyArray) and one.ndim)]
        rows = Counter(map(len, columns))
        for column in columns:
            is_beside_data = rows[len(column)] > 1 or self._is_sliced(run, len(column))
            if is_beside_data and len(column) >= _LEAST_SAMPLES and length_arrays.has_rare_top(column):
                self._add(run.loop, _Found(column, [partial(length_arrays.filled_with_top, column)]), is_sliced=False)

    def _add(self, loop: Loop, found: _Found, is_sliced: bool) -> None:
        own = self._by_loop[loop]
        if is_sliced:
            own.sliced = [*own.sliced, found][-_MOST_SLICED:]
        else:
            own.others.append(found)
        self._known.add_samples(len(found.data))
        if found.layouts:
            self._laid_out.add_samples(len(found.data))
            self._steering.set_worst_count(loop, max(map(len, own.worst)))
            loop.prove()

    def _scan(self, run: Pass, data: Any, can_lay_out: bool = True, fingerprint: object = None) -> None:
        loop = run.loop
        own = self._by_loop[loop]
        loader: DataLoader = DataLoader(data, self._steering.recording.request.size, shuffle=True, collate_fn=list)
        is_sliced = self._is_sliced(run, len(data))
        feed = own.feed if own.feed and run.number else self._loaders.own_feed(loop, loader)
        own.feed = own.feed or feed
        feed.is_indexed = not isinstance(data, Rows)
        if not (scan := self._loaders.new_scan(loop, feed, loader)):
            return
        varies = bool(scan.heaviest and len(scan.weights))
        loop.hides_data |= varies and not can_lay_out
        layouts = self._layouts(scan, loader) if varies and can_lay_out else []
        self._add(loop, _Found(data, layouts, fingerprint), is_sliced)

    def _layouts(self, scan: Scan, loader: DataLoader) -> list[_Layout]:
        assert scan.heaviest is not None
        data: Any = loader.dataset
        request = self._steering.recording.request
        size = min(request.size, len(data))
        champions = scan.heaviest.distinct_champions()
        each_alone = [[saved] for saved in champions]
        if request.scouts:  # as small batches are
            groups = each_alone
        elif self._steering.has_rows_for_samples:
            # With no fillers, among which a loop that draws at random would miss a champion in every third batch.
            groups = [champions] if size >= _DRAWS_FOR_EACH * len(champions) else [champions, *each_alone]
        else:
            groups = scan.heaviest.worst_batches(size, scan.heaviest_total(size))
        if not isinstance(data, Rows):
            return [partial(indexed_data.redirected, data, [saved.key for saved in group]) for group in groups]
        distinct = {id(saved): saved for group in groups for saved in group}
        loaded = dict(zip(distinct, load_samples(loader, list(distinct.values())), strict=True))
        return [partial(data.filled_with, [loaded[id(saved)] for saved in group]) for group in groups]

    def _is_sliced(self, run: Pass, length: int) -> bool:
        size = self._steering.recording.request.size
        return run.length is not None and abs(run.length * size - length) < size


def _values_in(held: Mapping[str, Any]) -> list[Any]:
    return list({id(part): part for value in held.values() for part in (value, *parts_of(value))}.values())


def _rows_among(values: list[Any]) -> list[Rows]:
    by_length: dict[int, list[list[object]]] = defaultdict(list)
    for value in values:
        if type(value) is list and len(value) >= _LEAST_SAMPLES and not containers.are_keys(value, values):
            by_length[len(value)].append(value)
    return [Rows(columns) for columns in by_length.values()]

"""Read a loader's samples one by one, weigh them, and keep the heaviest."""

import contextlib
import itertools
import math
import numbers
import pickle
import time
import traceback
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from batchfit.data import batches, extra_workers, loaders
from batchfit.data.batches import Axis
from batchfit.data.heaviest import Heaviest, SavedSample, pickle_sample
from batchfit.data.loaders import Collate
from batchfit.data.one_shot import batches_of, has_kept_enough
from batchfit.data.scan_clock import ScanClock

Extents = tuple[tuple[Axis, int], ...]
_Measured = tuple[list[int], list[tuple[dict[Axis, int], SavedSample]], list[Extents]]

BLOCK = 256  # samples that are read in a row, as storage is quicker at that
_PILOT_SAMPLES, _PILOT_SECONDS = 32, 2.0  # enough to time the collate function
_MOST_KNOWN_SHAPES = 10_000  # it only saves time, and must not grow with the data
_CHUNK_SECONDS = 0.05  # keeps the overhead low and the deadline sharp
_TIMING_SECONDS = 2.0  # of reading, before its speed is believed
_WORTH_WORKERS_SECONDS = 10.0  # of reading that is left
_STUCK_SECONDS = 30.0  # a fork may wait for ever on a lock or a thread of the original
_WHOLE_DATASET_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.DistributedSampler,
    torch_data.SequentialSampler,
    torch_data.WeightedRandomSampler,
)


@dataclass
class Reading:
    """The samples of one pass, in the order in which they were read."""

    positions: "array[int]" = field(default_factory=lambda: array("q"))
    weights: "array[float]" = field(default_factory=lambda: array("f"))
    shape_numbers: "array[int]" = field(default_factory=lambda: array("i"))
    is_whole: bool = True

    def __len__(self) -> int:
        return len(self.weights)

    def extend(self, other: "Reading", part: slice = slice(None)) -> None:
        self.positions += other.positions[part]
        self.weights += other.weights[part]
        self.shape_numbers += other.shape_numbers[part]

    def in_order(self) -> "Reading":
        """In the data's own order."""
        positions = self.positions
        starts = [index for index, (before, at) in enumerate(itertools.pairwise(positions), 1) if at != before + 1]
        runs = itertools.pairwise([0, *starts, len(positions)] if positions else [])
        ordered = Reading(is_whole=self.is_whole)
        for start, end in sorted(runs, key=lambda run: positions[run[0]]):
            ordered.extend(self, slice(start, end))
        return ordered


class Measure:
    """Stands in for the collate function, so that the loader's workers do the reading."""

    def __init__(self, collate_one: Callable[[object], object] | None, per_field: int) -> None:
        self.collate_one = collate_one
        self.seen = Heaviest(per_field)
        self._known: dict[Hashable, tuple[int, Extents]] = {}  # shapes that have been offered, and set no record

    def __call__(self, samples: list[object]) -> _Measured:
        weights = []
        records = []
        extents: list[Extents] = []
        for position, sample in enumerate(samples):
            measured = self.collate_one(sample) if self.collate_one else sample
            if known := self._known.get(signature := batches.plain_signature(measured)):
                weights.append(known[0])
                extents.append(known[1])
                continue
            lengths, weight = batches.extents(measured)
            extents.append(tuple(lengths.items()))
            lengths[batches.WHOLE] = weight
            weights.append(weight)
            # The lambda is called at once, if at all.
            saved = self.seen.offer(
                lengths,
                weight,
                lambda: SavedSample(weight, batches.describe_shapes(measured), position, pickle_sample(sample)),  # noqa: B023
            )
            if saved:
                records.append((lengths, saved))
            elif signature is not None and len(self._known) < _MOST_KNOWN_SHAPES:
                self._known[signature] = weight, extents[-1]
        return weights, records, extents


class Reader:
    """It begins with the loader's own workers, and takes more once it has seen that the reading would be slow.

    A stream keeps its own number, since it alone knows how it is shared out among them.
    """

    def __init__(self, loader: DataLoader, clock: ScanClock) -> None:
        self.loader = loader
        self.clock = clock
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.keys: Sequence[object] = () if self.is_stream else keys_of(loader)
        self.count = None if self.is_stream else len(self.keys)
        self.measure = Measure(None, 1)
        self.heaviest = Heaviest()
        self.shapes: dict[Extents, int] = {}  # each gets a number
        self._workers = loader.num_workers
        self._may_add_workers = not self.is_stream
        self._chunk = 1

    def first_samples(self) -> list[object]:
        until = self.clock.after(min(_PILOT_SECONDS, self.clock.limit / 10))
        chunks = ([key] for key in itertools.islice(self.keys, _PILOT_SAMPLES))
        found: list[object] = []
        for chunk in _read_through(self.loader, _pickled, chunks):
            found += _unpickled(chunk)
            if len(found) >= _PILOT_SAMPLES or self.clock.seconds > until:
                break
        # A fork cannot use the device.
        self._may_add_workers &= all(tensor.is_cpu for tensor in batches.tensors(found))
        return found

    def read(self, is_enough: Callable[[Reading], bool], positions: Sequence[int] | None = None) -> Reading:
        """All the samples, or those at the positions, until the time is over or that is enough. A stream has none."""
        self.heaviest.per_field = self.measure.seen.per_field
        count = self.count if positions is None or self.is_stream else len(positions)
        left = _spread(count or 0) if positions is None else iter(positions)
        reading = Reading()
        with contextlib.closing(self._stream_chunks() if self.is_stream else self._chunks(left, count or 0)) as chunks:
            for chunk, measured in chunks:
                self._add(reading, chunk, measured)
                self.clock.report(len(reading), count)
                if len(reading) != count and (self.clock.is_over or has_kept_enough() or is_enough(reading)):
                    reading.is_whole = False
                    break
        return reading

    def _add(self, reading: Reading, chunk: Sequence[int], measured: _Measured) -> None:
        weights, records, extents = measured
        reading.positions.extend(chunk[: len(weights)])
        reading.weights.extend(weights)
        reading.shape_numbers.extend(self.shapes.setdefault(shape, len(self.shapes)) for shape in extents)
        for lengths, saved in records:
            position = chunk[saved.position]
            key = None if self.is_stream else self.keys[position]
            placed = SavedSample(saved.weight, saved.shapes, position, saved.pickled, key)
            self.heaviest.offer(lengths, saved.weight, lambda: placed)  # noqa: B023

    def _stream_chunks(self) -> Generator[tuple[Sequence[int], _Measured], None, None]:
        read = 0
        for measured in _read_through(self.loader, self.measure, ()):
            yield range(read, read + len(measured[0])), measured
            read += len(measured[0])

    def _chunks(self, left: Iterator[int], count: int) -> Generator[tuple[Sequence[int], _Measured], None, None]:
        """Whenever the number of workers changes, what was asked for and has not come is asked for again."""
        read = 0
        while True:
            pending: deque[list[int]] = deque()
            workers = self._workers
            started = time.monotonic()
            read_before = read
            try:
                for measured in _read_through(self.loader, self.measure, self._keys_at(left, pending), workers):
                    read += len(pending[0])
                    yield pending.popleft(), measured
                    self._adapt(read, count, read - read_before, time.monotonic() - started)
                    if self._workers != workers:
                        break
                else:
                    return
            except Exception as error:
                if workers == self.loader.num_workers:
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the iterator, and so its workers, in a cycle
                self._workers = self.loader.num_workers  # if the fault is the data's own, it comes again
            left = itertools.chain(*pending, left)

    def _adapt(self, read: int, count: int, timed: int, seconds: float) -> None:
        """Sets the size of chunks, and the number of workers, from the time that so many samples took."""
        each = seconds / timed + 1e-9
        self._chunk = int(min(BLOCK, max(1, _CHUNK_SECONDS / each)))
        if seconds < _TIMING_SECONDS or self._workers != self.loader.num_workers:
            return
        self.clock.note_epoch(each * len(self.keys))
        if self._may_add_workers and each * (count - read) > _WORTH_WORKERS_SECONDS:
            self._may_add_workers = False
            self._workers = extra_workers.worker_count(self.loader)
            self.clock.report(read, count, is_due=True)

    def _keys_at(self, positions: Iterator[int], pending: deque[list[int]]) -> Iterator[list[object]]:
        while chunk := list(itertools.islice(positions, self._chunk)):
            pending.append(chunk)
            yield [self.keys[position] for position in chunk]


def load_samples(loader: DataLoader, saved: Sequence[SavedSample]) -> list[object]:
    """Those that were not stored are read again: in a worker if the loader has any, lest they share its open files."""
    keys = [one.key for one in saved if one.pickled is None]
    workers = min(1, loader.num_workers)
    chunks = _read_through(loaders.altered(loader, num_workers=workers), _pickled, [keys]) if keys else ()
    again = iter([sample for chunk in chunks for sample in _unpickled(chunk)])
    return [next(again) if one.pickled is None else pickle.loads(one.pickled) for one in saved]


def _read_through(
    source: DataLoader, collate_fn: Collate, chunks: Iterable[list[object]], workers: int | None = None
) -> Iterator[Any]:
    options: dict[str, Any] = {
        "num_workers": source.num_workers,
        "worker_init_fn": source.worker_init_fn,
        "multiprocessing_context": source.multiprocessing_context,
    }
    options |= {"batch_size": 8} if isinstance(source.dataset, IterableDataset) else {"batch_sampler": chunks}
    if workers is None or workers == source.num_workers:
        return batches_of(DataLoader(source.dataset, collate_fn=collate_fn, **options))
    options |= {"num_workers": workers, "timeout": _STUCK_SECONDS}
    if source.num_workers < 2:
        options["worker_init_fn"] = partial(extra_workers.start_worker, source.worker_init_fn)
        options["multiprocessing_context"] = source.multiprocessing_context or "fork"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of more workers than cores
        return batches_of(DataLoader(source.dataset, collate_fn=collate_fn, **options))


def _pickled(samples: list[object]) -> list[tuple[bytes | None, object]]:
    # A worker would otherwise send the whole base of each view through shared memory.
    return [(blob, None) if (blob := pickle_sample(sample)) else (None, sample) for sample in samples]


def _unpickled(chunk: list[tuple[bytes | None, object]]) -> list[object]:
    return [pickle.loads(blob) if blob else sample for blob, sample in chunk]


def keys_of(loader: DataLoader) -> Sequence[object]:
    """What the dataset will be asked for over the epochs."""
    sampler = loaders.sampler_of(loader)
    length = loaders.length_of(loader.dataset)
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sampler.indices
    if type(sampler) in _WHOLE_DATASET_SAMPLERS and length is not None:
        return range(length)
    drawn = itertools.chain.from_iterable(loaders.index_batches(loader))
    keys = list(itertools.islice(drawn, 2 * length if length else 1_000_000))
    if length and all(isinstance(key, numbers.Integral) for key in keys[:BLOCK]):
        # A sampler that draws anew, or drops a last batch, will reach the other samples in later epochs.
        again = itertools.islice(itertools.chain.from_iterable(loaders.index_batches(loader)), len(keys))
        if sampler is None or set(again) != set(keys) or len(set(keys)) + (loaders.batch_size_of(loader) or 0) > length:
            return range(length)
    return keys


def _spread(count: int) -> Iterator[int]:
    """Every position once: both ends first, since data is often sorted, then blocks from all over."""
    if count > 1:
        yield count - 1
    blocks = math.ceil(count / BLOCK)
    stride = next(step for step in itertools.count(int(blocks * 0.618) or 1) if math.gcd(step, blocks) == 1)
    for turn in range(blocks):
        start = (turn * stride % blocks) * BLOCK
        yield from range(start, min(start + BLOCK, max(1, count - 1)))

"""Read the data once, for a bounded time, to find what the worst batch is made of."""

import itertools
import math
import numbers
import pickle
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from batchfit.data import batches, loaders
from batchfit.data.batches import Axis
from batchfit.data.heaviest import Heaviest, Order, SavedSample, pickle_sample, shallow_copy
from batchfit.data.loaders import Collate
from batchfit.data.one_shot import batches_of, has_kept_enough
from batchfit.memory.batch_shapes import FieldLengths

if TYPE_CHECKING:
    from batchfit.data.true_order import OrderedLengths

_Extents = tuple[tuple[Axis, int], ...]
_BLOCK = 256  # samples that are read in a row, as storage is quicker at that
_MOST_FIELDS = 3  # whose lengths replays tell apart
_PILOT_SAMPLES = 32  # enough to time the collate function
_MOST_KNOWN_SHAPES = 10_000  # it only saves time, and must not grow with the data
# Randomly augmented data is read again and again, up to this many draws.
_AUGMENTED_DRAWS = 20_000
# A length before collation, such as characters before tokenizing, only approximates the length after.
_APPROXIMATE_CHAMPIONS = 4
_RANDOM_SAMPLERS = (torch_data.RandomSampler, torch_data.DistributedSampler)
_WHOLE_DATASET_SAMPLERS = (*_RANDOM_SAMPLERS, torch_data.SequentialSampler, torch_data.WeightedRandomSampler)


@dataclass
class Scan:
    """What is known of one loader's data. Without ``heaviest``, the loader hides its samples."""

    length: int | None = None
    heaviest: Heaviest | None = None
    weights: Sequence[float] = ()  # empty when all samples are alike
    fields: tuple[FieldLengths, ...] = ()  # those whose length varies
    axes: tuple[Axis, ...] = ()  # where a batch shows each of them, if samples were measured as collated
    order: Order = "any"
    true_order: "OrderedLengths | None" = None
    random_collate: bool = False
    samples_read: int = 0
    complete: bool = True
    stretch: float = 1.0  # the weight that the real run's heaviest sample may have, against the heaviest that was read
    size_axis: Axis | None = None  # where a batch shows its size
    whole_size: int | None = None  # about the size at which one batch holds it all, if a size counts tokens or the like
    seconds: float = 0.0  # how long each trial may look through a loader that hides its samples


def scan_samples(loader: DataLoader, seconds: float, trusts_order: bool = False) -> Scan:
    """``trusts_order`` says that the run reads the loader as it is, and does not share it out among ranks."""
    dataset = loader.dataset
    sampler = loaders.sampler_of(loader)
    is_stream = isinstance(dataset, IterableDataset)
    length = None if is_stream else loaders.length_of(dataset if sampler is None else sampler)
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate:
        return Scan(length, Heaviest())

    deadline = time.monotonic() + seconds
    reader = _Reader(loader)
    pilot = reader.first_samples(deadline - 0.9 * seconds)
    if not pilot:
        return Scan(0, Heaviest())
    random_collate = _collates_at_random(loader, pilot)
    collate_one = None if random_collate else _measuring_collate(loader, pilot, reader.count, seconds)
    exact = collate_one or loader.collate_fn is default_collate
    reader.measure = _Measure(collate_one, 1 if exact else _APPROXIMATE_CHAMPIONS)
    del pilot

    weights, complete = reader.read(deadline)
    read = len(weights)
    augmented = False
    if complete and reader.differs_when_reread(weights, deadline):
        augmented = True
        while len(weights) < _AUGMENTED_DRAWS and time.monotonic() < deadline and len(more := reader.read(deadline)[0]):
            weights += more

    order: Order = "any"
    if isinstance(sampler, torch_data.SequentialSampler) and complete and not augmented:
        order = "fixed"
    elif is_stream or isinstance(
        sampler, (*_RANDOM_SAMPLERS, torch_data.SequentialSampler, torch_data.SubsetRandomSampler)
    ):
        order = "random"
    alike = len(reader.heaviest.distinct_champions()) == 1 and min(weights) == max(weights)
    columns = reader.varying_lengths(by_axis=collate_one is not None)
    axes = tuple(columns)
    is_known = collate_one is not None and 0 < len(axes) <= _MOST_FIELDS
    true_order = None
    if is_known and trusts_order and order == "fixed" and (batch_sampler := loaders.batch_sampler_of(loader)):
        from batchfit.data.true_order import OrderedLengths  # it needs NumPy, and a program's order is never trusted

        true_order = OrderedLengths.of(list(columns.values()), reader.shape_numbers, weights, batch_sampler.drop_last)
    return Scan(
        length=read if is_stream and complete else length,
        heaviest=reader.heaviest if random_collate or not alike else Heaviest(),
        weights=weights if random_collate or not alike else (),
        fields=tuple(map(reader.field_lengths, columns.values())),
        axes=axes if is_known else (),
        true_order=true_order,
        order=order,
        random_collate=random_collate,
        samples_read=read,
        complete=complete,
    )


class _Measure:
    """Stands in for the collate function, so that the loader's own workers do the reading."""

    def __init__(self, collate_one: Callable[[object], object] | None, per_field: int) -> None:
        self.collate_one = collate_one
        self.seen = Heaviest(per_field)
        self._known: dict[Hashable, tuple[int, _Extents]] = {}  # shapes that have been offered, and set no record

    def __call__(
        self, samples: list[object]
    ) -> tuple[list[int], list[tuple[dict[Axis, int], SavedSample]], list[_Extents]]:
        weights = []
        records = []
        extents: list[_Extents] = []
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


class _Reader:
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.keys: Sequence[object] = () if self.is_stream else _keys(loader)
        self.count = None if self.is_stream else len(self.keys)
        self.measure = _Measure(None, 1)
        self.heaviest = Heaviest()
        self._shapes: dict[_Extents, int] = {}  # each gets a number
        self.shape_numbers = array("i")  # of the samples, for each time that they were read
        self._chunk = 1

    def first_samples(self, deadline: float) -> list[object]:
        positions = range(min(_PILOT_SAMPLES, self.count or 0))
        chunks = self._read_through(_pickled, ([self.keys[position]] for position in positions))
        found: list[object] = []
        for chunk in chunks:
            found += [pickle.loads(blob) if blob else sample for blob, sample in chunk]
            if len(found) >= _PILOT_SAMPLES or time.monotonic() > deadline:
                break
        return found

    def read(self, deadline: float, most: int | None = None) -> tuple["array[float]", bool]:
        """The weights of the samples in the data's order, and whether that was all of them."""
        self.heaviest.per_field = self.measure.seen.per_field
        pending: deque[list[int]] = deque()
        positions = array("q")
        weights = array("f")
        shape_numbers = array("i")
        shapes = self._shapes
        complete = True
        started = time.monotonic()
        for chunk_weights, records, extents in self._read_through(self.measure, self._chunks(pending, most)):
            chunk = range(len(weights), len(weights) + len(chunk_weights)) if self.is_stream else pending.popleft()
            positions.extend(chunk[: len(chunk_weights)])
            weights.extend(chunk_weights)
            shape_numbers.extend(shapes.setdefault(shape, len(shapes)) for shape in extents)
            for lengths, saved in records:
                position = chunk[saved.position]
                key = None if self.is_stream else self.keys[position]
                placed = SavedSample(saved.weight, saved.shapes, position, saved.pickled, key)
                self.heaviest.offer(lengths, saved.weight, lambda: placed)  # noqa: B023
            now = time.monotonic()
            # Chunks of about 50 ms keep the overhead low and the deadline sharp.
            self._chunk = int(min(_BLOCK, max(1, 0.05 * len(weights) / (now - started + 1e-9))))
            if (now > deadline or has_kept_enough() or len(weights) >= (most or math.inf)) and len(
                weights
            ) != self.count:
                complete = False
                break
        in_order = array("f")
        for run in _runs_in_order(positions):
            in_order += weights[run]
            if most is None:
                self.shape_numbers += shape_numbers[run]
        return in_order, complete

    def varying_lengths(self, by_axis: bool) -> dict[Axis, tuple[int, ...]]:
        """The fields whose length varies, and those lengths by shape number. Fields that always agree count once."""
        shapes = [dict(shape) for shape in self._shapes]
        axes = dict.fromkeys(axis for shape in shapes for axis in shape if (axis[1] >= 0) == by_axis)
        columns = {tuple(shape.get(axis, 0) for shape in shapes): axis for axis in axes}
        return {axis: column for column, axis in columns.items() if len(set(column)) > 1}

    def field_lengths(self, column: tuple[int, ...]) -> FieldLengths:
        return FieldLengths.of(Counter(map(column.__getitem__, self.shape_numbers)))

    def differs_when_reread(self, weights: "array[float]", deadline: float) -> bool:
        if len(weights) >= _AUGMENTED_DRAWS:
            return False
        deadline = min(deadline, time.monotonic() + 1)
        for _ in range(math.ceil(_BLOCK / len(weights))):
            again, _ = self.read(deadline, most=_BLOCK)
            if again != weights[: len(again)]:
                return len(again) > 0
            if time.monotonic() > deadline:
                break
        return False

    def _chunks(self, pending: deque[list[int]], most: int | None) -> Iterator[list[object]]:
        count = self.count or 0
        positions = iter(range(min(most, count))) if most else _spread(count)
        while chunk := list(itertools.islice(positions, self._chunk)):
            pending.append(chunk)
            yield [self.keys[position] for position in chunk]

    def _read_through(self, collate_fn: Collate, chunks: Iterator[list[object]]) -> Iterator[Any]:
        source = self.loader
        loader = DataLoader(
            source.dataset,
            collate_fn=collate_fn,
            num_workers=source.num_workers,
            worker_init_fn=source.worker_init_fn,
            multiprocessing_context=source.multiprocessing_context,
            **({"batch_size": 8} if self.is_stream else {"batch_sampler": chunks}),
        )
        return batches_of(loader)


def _runs_in_order(positions: Sequence[int]) -> list[slice]:
    """Where the runs of consecutive positions lie, in the data's order."""
    starts = [index for index, (before, at) in enumerate(itertools.pairwise(positions), 1) if at != before + 1]
    runs = itertools.pairwise([0, *starts, len(positions)] if positions else [])
    return [slice(*run) for run in sorted(runs, key=lambda run: positions[run[0]])]


def _pickled(samples: list[object]) -> list[tuple[bytes | None, object]]:
    # A worker would otherwise send the whole base of each view through shared memory.
    return [(blob, None) if (blob := pickle_sample(sample)) else (None, sample) for sample in samples]


def _keys(loader: DataLoader) -> Sequence[object]:
    """What the dataset will be asked for over the epochs."""
    sampler = loaders.sampler_of(loader)
    length = loaders.length_of(loader.dataset)
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sampler.indices
    if type(sampler) in _WHOLE_DATASET_SAMPLERS and length is not None:
        return range(length)
    drawn = itertools.chain.from_iterable(loaders.index_batches(loader))
    keys = list(itertools.islice(drawn, 2 * length if length else 1_000_000))
    if length and all(isinstance(key, numbers.Integral) for key in keys[:_BLOCK]):
        # A sampler that draws anew, or drops a last batch, will reach the other samples in later epochs.
        again = itertools.islice(itertools.chain.from_iterable(loaders.index_batches(loader)), len(keys))
        if sampler is None or set(again) != set(keys) or len(set(keys)) + (loaders.batch_size_of(loader) or 0) > length:
            return range(length)
    return keys


def _spread(count: int) -> Iterator[int]:
    """Every position once: both ends first, since data is often sorted, then blocks from all over."""
    if count > 1:
        yield count - 1
    blocks = math.ceil(count / _BLOCK)
    stride = next(step for step in itertools.count(int(blocks * 0.618) or 1) if math.gcd(step, blocks) == 1)
    for turn in range(blocks):
        start = (turn * stride % blocks) * _BLOCK
        yield from range(start, min(start + _BLOCK, max(1, count - 1)))


def _collates_at_random(loader: DataLoader, pilot: list[object]) -> bool:
    if loader.collate_fn is default_collate:
        return False
    pair = (pilot * 2)[:2]
    return len({batches.extents(loader.collate_fn(list(map(shallow_copy, pair))))[1] for _ in range(32)}) > 1


def _measuring_collate(
    loader: DataLoader, pilot: list[object], count: int | None, seconds: float
) -> Callable[[object], object] | None:
    """Measuring after collation is exact but slower. Do it when there is time, or when raw samples show nothing."""
    if loader.collate_fn is default_collate:
        return None

    def timed(copies: int) -> tuple[Callable[[object], object], float]:
        collate_one = partial(_collate_copies, loader.collate_fn, copies)
        started = time.monotonic()
        for sample in pilot:
            collate_one(sample)
        return collate_one, (time.monotonic() - started) / len(pilot) * (count or 0)

    try:
        collate_one, projected = timed(1)
    except Exception:
        collate_one, projected = timed(2)  # it needs several samples, or else this raises its real fault
    is_worth_it = projected < seconds / 3 or len({batches.extents(sample)[1] for sample in pilot}) == 1
    return collate_one if is_worth_it else None


def _collate_copies(collate_fn: Collate, copies: int, sample: object) -> object:
    return collate_fn([shallow_copy(sample) for _ in range(copies)])

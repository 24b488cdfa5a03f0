"""Read the data once, to find what the worst batch is made of."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from batchfit.core.extremes import Tail
from batchfit.data import batches, collating, loaders, padding, randomness
from batchfit.data.ascent import record_shares
from batchfit.data.batch_reading import COUNTING_SECONDS, ReadingEnd, read_batches
from batchfit.data.batches import Axis
from batchfit.data.collating import RandomCollate
from batchfit.data.heaviest import Heaviest
from batchfit.data.loaders import Loader
from batchfit.data.one_shot import batches_of
from batchfit.data.reader import Measure, Reader, Reading, load_samples
from batchfit.data.scan_clock import ScanClock
from batchfit.data.stacking import NAME_SHARE, stacks_one_shape
from batchfit.data.totals import Order, Replacement, heaviest_total
from batchfit.memory.batch_shapes import FieldLengths

if TYPE_CHECKING:
    from batchfit.data.true_order import OrderedLengths

_MOST_FIELDS = 3  # whose lengths replays tell apart
# A length before collation, such as characters before tokenizing, only approximates the length after.
_APPROXIMATE_CHAMPIONS = 4
_COLLATING_SECONDS = 20.0  # that exact lengths are worth, unless the user gives the time
_FIRST_LOOK_SECONDS, _LATER_LOOK_SECONDS = 1.0, 0.1  # at data of one shape, and at the next epoch's
_TRIAL_LOOK_SECONDS = 5.0  # through a loader that hides its samples, if its end is out of reach
_MOST_STREAMED = 10_000_000  # unless the user gives the time: an endless stream would fill the host with weights
_LONG_RUN_EPOCHS, _LONG_RUN_SAMPLES = 100, 1_000_000  # at least, where the run's length is unknown
_MOST_UNREAD_STRETCH = 8.0  # a few samples say next to nothing, and the result is not validated anyway
_SHUFFLING = (torch_data.RandomSampler, torch_data.DistributedSampler, torch_data.SubsetRandomSampler)


@dataclass
class Scan:
    """What is known of one loader's data. Without ``heaviest``, the loader hides its samples."""

    length: int | None = None
    heaviest: Heaviest | None = None
    weights: Sequence[float] = ()  # empty when all samples are alike
    top_weight: float = 0  # also then; 0 where it is chance
    fields: tuple[FieldLengths, ...] = ()  # those whose length varies
    axes: tuple[Axis, ...] = ()  # where a batch shows each of them, if samples were measured as collated
    order: Order = "any"
    true_order: "OrderedLengths | None" = None
    record_shares: tuple[float, ...] = ()  # where no ``true_order`` says it all
    replacement: Replacement | None = None
    random_collate: RandomCollate | None = None
    is_augmented: bool = False  # a sample has another shape each time that it is read
    is_unpadded: bool = False  # the samples have one shape, and were weighed without their zeros
    has_keys: bool = True  # the saved samples' keys are those of the loader's dataset
    reread_weights: tuple[int, ...] = ()  # of the saved samples, by which another run tells that it has the same data
    samples_read: int = 0  # or batches, if it hides its samples
    complete: bool = True  # what was not read can be no larger
    took_seconds: float = 0.0
    stretch: float = 1.0  # the weight that the real run's heaviest batch may have, against the worst that is served
    excess_weight: float = 0.0  # in place of that, where samples are packed: what the worst batch gets on top
    size_axis: Axis | None = None  # where a batch shows its size
    whole_size: int | None = None  # about the size at which one batch holds it all, if a size counts tokens or the like
    seconds: float = 0.0  # how long each trial may look through a loader that hides its samples

    @property
    def has_independent_draws(self) -> bool:
        return self.replacement is not None and not self.replacement.as_drawn

    @property
    def outline(self) -> tuple[int | None, float, float]:
        """The same for the same samples in another order."""
        return self.length, sum(self.weights), self.top_weight

    def heaviest_total(self, size: int) -> float:
        if self.replacement:
            return self.replacement.heaviest_total(size) + self.excess_weight
        return heaviest_total(self.weights, size, self.order) + self.excess_weight

    def without_samples(self) -> "Scan | None":
        """A copy that holds none of the user's data. None if its heaviest samples could not be read again."""
        if not self.heaviest or not self.heaviest.champions:
            return replace(self)
        heaviest = self.heaviest.without_samples() if self.has_keys and not self.is_augmented else None
        return replace(self, heaviest=heaviest) if heaviest else None


def scan_samples(
    loader: DataLoader,
    seconds: float | None,
    trusts_order: bool = False,
    epochs: float | None = None,
    name: str = "the data",
    had_one_shape: bool = False,
) -> Scan:
    """``trusts_order`` says that the run reads the loader as it is, and does not share it out among ranks."""
    dataset = loader.dataset
    sampler = loaders.sampler_of(loader)
    is_stream = isinstance(dataset, IterableDataset)
    length = None if is_stream else loaders.length_of(dataset if sampler is None else sampler)
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate:
        return Scan(length, Heaviest(), top_weight=sum(math.prod(column.shape[1:]) for column in dataset.tensors))

    reader = Reader(loader, ScanClock(name, seconds, epochs))
    pilot = reader.first_samples()
    if not pilot:
        return Scan(0, Heaviest())
    is_random = collating.draws_at_random(loader.collate_fn, pilot)
    spare_seconds = seconds / 3 if seconds else _COLLATING_SECONDS
    collate_one = None
    if not is_random:
        collate_one = collating.measuring_collate(loader.collate_fn, pilot, reader.count, spare_seconds)
    is_exact = collate_one or loader.collate_fn is default_collate
    reader.measure = Measure(collate_one, 1 if is_exact else _APPROXIMATE_CHAMPIONS)
    first_look = _FirstLook(reader, pilot[0], is_random, _LATER_LOOK_SECONDS if had_one_shape else _FIRST_LOOK_SECONDS)
    del pilot

    reading = reader.read(first_look.is_enough).in_order()
    has_one_shape = not reading.is_whole and first_look.shows_one_shape(reading)
    if is_stream:
        length = len(reading) if reading.is_whole else loaders.length_of(dataset) if has_one_shape else None
    scan = Scan(length, reader.heaviest, samples_read=len(reading), complete=reading.is_whole or has_one_shape)
    run_samples = _run_samples(length, len(reading), epochs)
    scan.is_augmented = reading.is_whole and randomness.differs_when_reread(reader, reading)
    scan.top_weight = 0 if scan.is_augmented else max(reading.weights)
    if scan.is_augmented:
        _keep_room(scan, loader, randomness.draw_again(reader, reading, run_samples), math.inf)
    elif not scan.complete:
        extreme = Tail.of(reading.weights).extreme(reader.count or run_samples)
        _keep_room(scan, loader, extreme, _MOST_UNREAD_STRETCH)
    if is_random:
        pair = load_samples(loader, reader.heaviest.distinct_champions()[:1] * 2)
        scan.random_collate = RandomCollate.of(loader.collate_fn, pair, run_samples / 2)
        scan.stretch *= scan.random_collate.stretch

    if isinstance(sampler, torch_data.SequentialSampler) and scan.complete and not scan.is_augmented:
        scan.order = "fixed"
    elif is_stream or isinstance(sampler, (*_SHUFFLING, torch_data.SequentialSampler)):
        scan.order = "random"
    are_alike = len(reader.heaviest.distinct_champions()) == 1 and min(reading.weights) == max(reading.weights)
    if (are_alike or has_one_shape) and not is_random:
        scan.heaviest = Heaviest()
    else:
        scan.weights = reading.weights
        scan.replacement = randomness.replacement_of(reader, reading, run_samples)
    if not has_one_shape:
        _add_fields(scan, reader, reading, trusts_order)
    if scan.complete and not scan.true_order and len(scan.weights) == scan.length:
        scan.record_shares = record_shares(reader.loader, scan.weights)
    scan.took_seconds = reader.clock.seconds
    return scan


def add_other_run(scan: Scan, other: Scan, loader: DataLoader, needs_keys: bool) -> None:
    """For data that each run shuffles, splits or samples anew. The real one can get the other's samples, or new ones.

    Where the worst batch is read by its keys, those samples cannot be served, and get room.
    """
    if not (len(scan.weights) and scan.heaviest and other.heaviest):
        return
    own_top, others_top = (one.heaviest.distinct_champions()[0].weight for one in (scan, other) if one.heaviest)
    extreme = others_top * other.stretch + other.excess_weight
    if own_top != others_top:
        extreme = max(extreme, Tail.of(scan.weights).extreme(len(scan.weights)))
    if not needs_keys:
        scan.heaviest.add_champions_of(other.heaviest)
        is_reordered = (len(scan.weights), sum(scan.weights)) == (len(other.weights), sum(other.weights))
        if is_reordered and all(saved.pickled for saved in scan.heaviest.saved):
            scan.reread_weights = ()  # only the order changes, which is worth no further scan
            scan.has_keys = False
    stretch = scan.stretch
    _keep_room(scan, loader, extreme, math.inf)
    scan.stretch = max(scan.stretch, stretch)


def has_padded_samples(loader: DataLoader) -> bool:
    """Of a dataset that can be read again, without being used up."""
    reader = Reader(loader, ScanClock("the data", None))
    return not reader.is_stream and padding.are_padded(reader.first_samples())


def scan_unpadded(loader: DataLoader, seconds: float | None, epochs: float | None, name: str) -> Scan:
    """Of samples of one shape, whose steps follow what is not padding."""
    reader = Reader(loader, ScanClock(name, seconds, epochs))
    reader.first_samples()  # they show whether it may take more workers
    reader.measure = Measure(padding.without_padding, 1)
    reading = reader.read(lambda _: False).in_order()
    scan = Scan(reader.count, reader.heaviest, reading.weights, order="random", is_unpadded=True)
    _add_fields(scan, reader, reading, trusts_order=False)
    if not reading.is_whole:
        _keep_room(scan, loader, Tail.of(reading.weights).extreme(reader.count or 0), _MOST_UNREAD_STRETCH)
    return replace(
        scan, axes=(), samples_read=len(reading), complete=reading.is_whole, took_seconds=reader.clock.seconds
    )


def scan_batches(loader: Loader, seconds: float | None, name: str = "the data") -> Scan:
    """Of a loader that hides its samples. Each trial looks for its own batches; this says for how long."""
    clock = ScanClock(name, seconds)
    seen = _SeenBatches(clock)
    end = read_batches(batches_of(loader), seen.add, clock, _MOST_STREAMED if clock.is_automatic else math.inf)
    count = len(seen.weights)
    if end is ReadingEnd.ONE_SHAPE:
        return Scan(samples_read=count)
    if end is ReadingEnd.WHOLE:
        return Scan(samples_read=count, took_seconds=clock.seconds, seconds=clock.limit)
    extreme = Tail.of(seen.weights).extreme(_run_samples(None, count, None))
    return Scan(
        samples_read=count,
        complete=False,
        took_seconds=clock.seconds,
        stretch=max(1.0, min(extreme, _MOST_UNREAD_STRETCH * max(seen.weights)) / max(1, seen.within_reach)),
        seconds=seen.look_seconds,
    )


class _SeenBatches:
    def __init__(self, clock: ScanClock) -> None:
        self.weights: list[int] = []
        self.look_seconds = min(_TRIAL_LOOK_SECONDS, clock.limit / 4)
        self.within_reach = 0  # the heaviest that a trial gets to in that time
        self._clock = clock
        self._first_shapes: dict[Axis, int] = {}
        self._are_alike = True

    def add(self, batch: object) -> bool:
        shapes, weight = batches.extents(batch)
        self._first_shapes = self._first_shapes or shapes
        self._are_alike &= shapes == self._first_shapes
        if not self.weights or self._clock.seconds < self.look_seconds:
            self.within_reach = max(self.within_reach, weight)
        self.weights.append(weight)
        return self._are_alike


class _FirstLook:
    """Ends the reading early where shapes cannot vary. Data that is quick to read is read in full all the same."""

    def __init__(self, reader: Reader, sample: object, collates_at_random: bool, seconds: float) -> None:
        self._reader = reader
        self._sample = sample
        self._collates_at_random = collates_at_random
        is_counted = reader.is_stream and loaders.length_of(reader.loader.dataset) is None
        self._until = reader.clock.after(COUNTING_SECONDS if is_counted else seconds)

    def is_enough(self, reading: Reading) -> bool:
        if self._reader.clock.seconds > self._until:
            self._until = math.inf
            return self.shows_one_shape(reading)
        return self._reader.is_stream and self._reader.clock.is_automatic and len(reading) >= _MOST_STREAMED

    def shows_one_shape(self, reading: Reading) -> bool:
        return min(reading.weights) >= (1 - NAME_SHARE) * max(reading.weights) and self._stacks

    @cached_property
    def _stacks(self) -> bool:
        return stacks_one_shape(self._reader.loader, self._sample, self._collates_at_random)


def _run_samples(length: int | None, read: int, epochs: float | None) -> float:
    if length and epochs:
        return length * epochs
    return max(_LONG_RUN_SAMPLES, _LONG_RUN_EPOCHS * (length or read))


def _keep_room(scan: Scan, loader: DataLoader, extreme: float, most_stretch: float) -> None:
    """For a sample of that weight, which no trial can serve."""
    assert scan.heaviest is not None
    heavy = scan.heaviest.distinct_champions()[0]
    if not 0 < heavy.weight < extreme:
        return
    extreme = min(extreme, most_stretch * heavy.weight)
    light = scan.heaviest.by_weight[min(scan.heaviest.by_weight)]
    if loaders.is_resizable(loader) and collating.packs(loader.collate_fn, *load_samples(loader, [light, heavy])):
        scan.excess_weight = extreme - heavy.weight
    else:
        scan.stretch = extreme / heavy.weight


def _add_fields(scan: Scan, reader: Reader, reading: Reading, trusts_order: bool) -> None:
    """Those whose length varies. Fields that always agree count once."""
    is_collated = reader.measure.collate_one is not None
    shapes = [dict(shape) for shape in reader.shapes]
    all_axes = dict.fromkeys(axis for shape in shapes for axis in shape if (axis[1] >= 0) == is_collated)
    distinct = {tuple(shape.get(axis, 0) for shape in shapes): axis for axis in all_axes}
    columns = {axis: column for column, axis in distinct.items() if len(set(column)) > 1}  # by shape number
    numbers = reading.shape_numbers
    scan.fields = tuple(FieldLengths.of(Counter(map(column.__getitem__, numbers))) for column in columns.values())
    if not is_collated or not 0 < len(columns) <= _MOST_FIELDS:
        return
    scan.axes = tuple(columns)
    if trusts_order and scan.order == "fixed" and (batch_sampler := loaders.batch_sampler_of(reader.loader)):
        from batchfit.data.true_order import OrderedLengths  # it needs NumPy, and a program's order is never trusted

        scan.true_order = OrderedLengths.of(list(columns.values()), numbers, reading.weights, batch_sampler.drop_last)

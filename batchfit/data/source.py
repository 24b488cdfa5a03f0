"""The batches of one trial: ordinary ones from the loader, and the worst that its data can make."""

import copy
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property, partial

from torch.utils.data import DataLoader

from batchfit.data import batches, loaders
from batchfit.data.collating import TRIAL_DRAWS
from batchfit.data.heaviest import SavedSample, shallow_copy
from batchfit.data.loaders import Collate, Loader
from batchfit.data.one_shot import batches_of, has_kept_enough
from batchfit.data.random_state import same_random_state, seed_all
from batchfit.data.reader import load_samples
from batchfit.data.sampler_batches import heaviest_index_batches
from batchfit.data.scan import Scan
from batchfit.data.splitting import filled

_RANDOM_COLLATE_SECONDS = 5.0  # for a slow collate function that draws at random


class ShortBatchError(Exception):
    """The data cannot fill a batch of the size asked for."""

    def __init__(self, available: int) -> None:
        super().__init__(f"the data fills batches of at most {available}")
        self.available = available


class BatchSource:
    """With ``must_fill``, only full batches are served. Otherwise a short loader serves what it has."""

    sizes_vary = False

    def __init__(self, loader: Loader, scan: Scan, size: int, must_fill: bool = True) -> None:
        self.loader = loader
        self.scan = scan
        self.must_fill = must_fill
        self.size = size if must_fill and scan.size_axis is not None else loaders.batch_size_of(loader) or size
        self.scan_was_partial = False
        self.last_samples = 0  # in the batch that was served last
        self.most_samples: int | None = None  # in the worst batches of a custom sampler, once they are known
        self._least_samples = self.size
        self._ordinary = self._full_batches()

    @cached_property
    def worst(self) -> list[Callable[[], object]]:
        return self._worst()

    def serve_short_batches(self) -> None:
        """As an epoch ends with one, though not of a lone sample, which BatchNorm refuses."""
        self._least_samples = min(2, self.size)

    def ordinary(self) -> object:
        """Raises StopIteration if the data is empty."""
        return next(self._ordinary)

    def heavy(self, turn: int) -> object:
        self.last_samples = min(self.size, self.scan.length or self.size)
        return self.worst[turn % len(self.worst)]() if self.worst else self.ordinary()

    def close(self) -> None:
        """Ends the loader's workers. Left to the collector, each would be waited on for seconds."""
        self._ordinary.close()

    def _full_batches(self) -> Generator[object, None, None]:
        while True:
            largest = 0
            served = False
            for count, batch in self._counted():
                largest = max(largest, count)
                if count >= self._least_samples or not self.must_fill:
                    served = True
                    self.last_samples = count
                    yield batch
            if not served:
                if not self.must_fill:
                    return
                raise ShortBatchError(largest or min(self.scan.length or self.size // 2, self.size - 1))

    def _counted(self) -> Iterator[tuple[int, object]]:
        loader = self.loader
        if loaders.is_plain(loader):
            yield from batches_of(loaders.altered(loader, collate_fn=partial(with_count, loader.collate_fn)))
        elif self.scan.size_axis is not None:
            yield from ((batches.extents(batch)[0].get(self.scan.size_axis, 0), batch) for batch in batches_of(loader))
        else:
            # The size does not show in a batch. It is full if the loader knows its size, or another one follows it.
            iterator = batches_of(loader)
            first = list(itertools.islice(iterator, 2))
            is_full = len(first) == 2 or (self.scan.whole_size or self.scan.length or 0) >= self.size
            while first:
                yield (self.size if is_full else 0), first.pop(0)
            yield from ((self.size, batch) for batch in iterator)

    def _worst(self) -> list[Callable[[], object]]:
        scan = self.scan
        if scan.heaviest is None:
            return [partial(_same, batch) for batch in self._heaviest_batches()]
        size = self.size
        loader = self.loader
        assert isinstance(loader, DataLoader)  # only those have their samples scanned
        if loaders.batch_sampler_of(loader) is None:
            found = heaviest_index_batches(loader, scan, size)
            self.most_samples = max(map(len, found), default=None)
            return [partial(_collate_keys, loader, keys) for keys in found]
        if not len(scan.weights):
            return []
        if scan.length is not None:
            size = min(size, scan.length)
        if scan.true_order and (starts := scan.true_order.heaviest_starts(size)):
            return [partial(self._batch_of, loader, range(start, start + size)) for start in starts]
        groups = scan.heaviest.worst_batches(size, scan.heaviest_total(size))
        return [partial(self._collate, loader, group) for group in groups]

    def _batch_of(self, loader: DataLoader, keys: Sequence[int]) -> object:
        self.last_samples = len(keys)
        # Through the loader's workers, if it has any: a read here could open files that they would then share.
        workers = {"num_workers": min(1, loader.num_workers), "persistent_workers": False}
        return next(batches_of(loaders.altered(loader, batch_sampler=[list(keys)], **workers)))

    def _collate(self, loader: DataLoader, group: list[SavedSample]) -> object:
        distinct = {id(saved): saved for saved in group}
        samples = dict(zip(distinct, load_samples(loader, list(distinct.values())), strict=True))

        def draw() -> object:
            # A collate function may change its samples, and one stands for many.
            copies = [(copy.deepcopy if saved.pickled else shallow_copy)(samples[id(saved)]) for saved in group]
            return loaders.collate(loader, copies)

        if not self.scan.random_collate:
            return draw()
        with same_random_state():
            seed_all(self.scan.random_collate.seed)
            batch = draw()
        deadline = time.monotonic() + _RANDOM_COLLATE_SECONDS
        for _ in range(TRIAL_DRAWS):
            batch = max(batch, draw(), key=lambda candidate: batches.extents(candidate)[1])
            if time.monotonic() > deadline:
                break
        return batch

    def _heaviest_batches(self) -> list[object]:
        """For a loader that hides its samples: look through its batches, and keep the largest of each field."""
        if not self.scan.seconds:  # they all have one shape
            return []
        deadline = time.monotonic() + self.scan.seconds
        best: dict[batches.Axis, tuple[int, object]] = {}
        least: dict[batches.Axis, int] = {}
        for batch in _with_last_filled(batches_of(self.loader), self.scan.size_axis):
            lengths = batches.measures(*batches.extents(batch), has_fixed_size=self.scan.size_axis is not None)
            least |= {axis: min(length, least.get(axis, length)) for axis, length in lengths.items()}
            best |= {axis: (length, batch) for axis, length in lengths.items() if length > best.get(axis, (-1,))[0]}
            if time.monotonic() > deadline or has_kept_enough():
                self.scan_was_partial = self.scan.complete  # otherwise that is said already
                break
        heavier = [batch for axis, (length, batch) in best.items() if length > least[axis]]
        return list({id(batch): batch for batch in heavier}.values())


def _with_last_filled(served: Iterator[object], size_axis: batches.Axis | None) -> Iterator[object]:
    """A loader's batches, and then its short last one again, as large as the first."""
    counts = []
    batch = None
    for batch in served:
        yield batch
        counts.append(batches.extents(batch)[0].get(size_axis, 0) if size_axis else 0)
    if size_axis and counts and 0 < counts[-1] < counts[0]:
        yield filled(batch, counts[-1], counts[0], size_axis[1])


def _collate_keys(loader: DataLoader, keys: list[object]) -> object:
    return loaders.collate(loader, [loader.dataset[key] for key in keys])


def with_count(collate_fn: Collate, samples: list[object]) -> tuple[int, object]:
    return len(samples), collate_fn(samples)


def _same(batch: object) -> object:
    return batch

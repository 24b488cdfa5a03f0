"""The batches that a trial can serve in place of one of the program's loaders."""

import contextlib
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from batchfit.core.settings import AUTOMATIC_SCAN_SECONDS
from batchfit.data import batches, loaders, padding
from batchfit.data.last_batch import last_batch_size, short_batches
from batchfit.data.one_shot import left_whole
from batchfit.data.random_state import same_random_state
from batchfit.data.scan import Scan, add_other_run, has_padded_samples, scan_samples, scan_unpadded
from batchfit.data.source import BatchSource
from batchfit.programs.inside.data_marks import heaviest_keys, reread_saved, selection_of, state_of
from batchfit.programs.inside.rereading import Rereading, are_shards
from batchfit.recording.loops import SMALL_SIZE, Loop

_MOST_RESCANS, _RESCAN_SECONDS = 8, 10.0  # data that is made anew in every epoch is scanned so often, or for so long


class Feed:
    """One loop's data. It keeps no loader, which the program may want to be rid of."""

    def __init__(self, name: str, scans: dict[str, bytes], seconds: float | None, size: int) -> None:
        self.scan: Scan | None = None
        self.error = ""
        self._name = name
        self._scans = scans
        self._size = size
        self.trains = False
        self.is_indexed = False  # by the loop itself, which is given keys
        self.seconds = seconds
        self.epochs: float | None = None  # of the real run, if they are known before the scan
        self.pass_number = 0  # in the real run
        self._scanned_passes = [0]  # in which the data was new
        self._rereading = Rereading(seconds or AUTOMATIC_SCAN_SECONDS, _RESCAN_SECONDS, _MOST_RESCANS)
        self._has_looked_for_padding = False
        self._is_padded = False
        self._is_only_shuffled = False  # what seemed to be other data had the same samples, and is slow to scan
        self._dataset: Callable[[], object] = lambda: None
        self._dataset_id = 0
        self._reread: tuple[int, ...] = ()  # the saved samples' weights, as of the latest scan
        self._most_samples: int | None = None
        self._state: object = None
        self._selection = 0

    def worst_batches(self, loader: DataLoader) -> list[Callable[[], object]]:
        """Scans first, unless an earlier pass or trial has, and the data is still the same."""
        if self.error or not loaders.collates_samples(loader):
            return []
        with self.reading(loader) as plain:
            if self.scan is None:
                self._scan(plain)
            elif self._has_changed(plain) and self._rereading.claim_pass():
                self._scan_again(plain)
            assert self.scan is not None
            with contextlib.closing(BatchSource(plain, self.scan, batch_size_of(loader) or 1, False)) as source:
                worst = source.worst
                self._most_samples = source.most_samples
                return worst
        return []

    @contextlib.contextmanager
    def reading(self, loader: DataLoader) -> Iterator[DataLoader]:
        """Gives a copy to read beside the program's own pass. An error is noted, and goes no further."""
        try:
            with (
                same_random_state(),  # ranks that share a seed stay in step, however far each one's scan gets
                left_whole([loader.dataset] if isinstance(loader.dataset, IterableDataset) else []),
            ):
                yield loaders.as_base_class(loader)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the program will meet it too, if it is its own
            self.error = f"{type(error).__name__}: {error}"
            self.scan = None

    def has_unread_shards(self, loop: Loop) -> bool:
        """After the last pass."""
        scanned = sum(key.startswith(f"{self._name} ") for key in self._scans)
        has_skipped_one = loop.skipped_passes > 0 and scanned <= self.pass_number
        return self._rereading.leaves_shards_unread(has_skipped_one or loop.has_unopened_passes)

    def is_other_stream(self, loader: DataLoader) -> bool:
        """Whether it may have moved on to another shard."""
        return isinstance(loader.dataset, IterableDataset) and self._may_have_other_samples(loader)

    def look_past_padding(self, loader: DataLoader) -> bool:
        """For steps that differ though their batches do not. True if the data is then to be scanned again."""
        if self._has_looked_for_padding or self.scan is None or len(self.scan.weights):
            return False
        self._has_looked_for_padding = True
        with same_random_state():
            self._is_padded = has_padded_samples(loaders.as_base_class(loader))
        if self._is_padded:
            self.scan = None
            self._scans.pop(self._key, None)
        return self._is_padded

    def weight_of(self, batch: object) -> int:
        return padding.unpadded_weight(batch) if self.scan and self.scan.is_unpadded else batches.extents(batch)[1]

    def small_batches(self, loader: DataLoader) -> DataLoader:
        """The same loader, with two samples in a batch: the heaviest, so that no growth in the inputs is hidden."""
        # Samples that come alone may not stack, and two would outweigh a small budget's worst batch.
        count = min(SMALL_SIZE, batch_size_of(loader) or self._most_samples or SMALL_SIZE)
        keys: Iterator[list[object]]
        if isinstance(loader.dataset, IterableDataset):
            keys = itertools.repeat([None] * count)
        elif (heaviest := heaviest_keys(self.scan)) and not isinstance(loader.dataset, Subset):
            keys = itertools.repeat((heaviest * count)[:count])
        else:
            assert loader.batch_sampler is not None
            keys = (list(batch)[:count] for batch in loader.batch_sampler)
        return loaders.as_base_class(
            loader, batch_sampler=keys, num_workers=min(1, loader.num_workers), persistent_workers=False
        )

    def last_batch_size(self, loader: DataLoader) -> int:
        return last_batch_size(loaders.as_base_class(loader), self.scan.length if self.scan else None)

    def short_batches(self, loader: DataLoader, size: int) -> DataLoader:
        return short_batches(loaders.as_base_class(loader), size)

    @property
    def top_weight(self) -> float:
        return self.scan.top_weight if self.scan else 0

    @property
    def is_scan_likely(self) -> bool:
        return self.scan is None or len(self._scanned_passes) > 1

    @property
    def _key(self) -> str:
        return f"{self._name} {self._scanned_passes[-1]}"

    def _scan(self, loader: DataLoader) -> None:
        self._selection = selection_of(loader)
        self.scan = self._scanned(loader)
        self._dataset_id = id(loader.dataset)
        self._reread = self.scan.reread_weights or reread_saved(loader, self.scan)
        self._state = state_of(loader)
        with contextlib.suppress(TypeError):  # a list
            self._dataset = weakref.ref(loader.dataset)

    def _scan_again(self, loader: DataLoader) -> None:
        before = self.scan
        self._scanned_passes.append(self.pass_number)
        self._scan(loader)
        assert before is not None and self.scan is not None
        self._rereading.add(self.scan.took_seconds)
        self._rereading.has_shards |= are_shards([before.top_weight, self.top_weight])
        self._is_only_shuffled = self.scan.outline == before.outline and self.scan.took_seconds >= _RESCAN_SECONDS

    def _scanned(self, loader: DataLoader) -> Scan:
        key = self._key
        dataset = loader.dataset
        split: int | None = self._selection
        of_other_data = None
        if key in self._scans:
            scanned_split, scan = pickle.loads(self._scans[key])
            if scanned_split not in (split, None) and len(scan.weights):
                # Each run splits the data anew, so the real one can get any sample.
                whole = dataset.dataset if isinstance(dataset, Subset) else dataset
                loader = DataLoader(whole, SMALL_SIZE, True, collate_fn=loader.collate_fn)
                split = None
            elif scan.reread_weights and scan.reread_weights != reread_saved(loader, scan):
                of_other_data = scan
            else:
                return scan
            self._is_padded |= scan.is_unpadded
        seconds = self.seconds
        if self.scan and not self.scan.complete:  # it would not be finished this time either
            seconds = (seconds or AUTOMATIC_SCAN_SECONDS) / _MOST_RESCANS
        name = self._name.rpartition(" (")[0] or self._name
        if self._is_padded:
            scan = scan_unpadded(loader, seconds, self.epochs, name)
        else:
            had_one_shape = self.scan is not None and not len(self.scan.weights)
            scan = scan_samples(loader, seconds, epochs=self.epochs, name=name, had_one_shape=had_one_shape)
        scan.has_keys = loader.dataset is dataset
        if self._holds_batches(loader, scan):
            return scan
        if scan.has_keys and scan.complete:  # else no new scan would help
            scan.reread_weights = reread_saved(loader, scan)
        if of_other_data:
            add_other_run(scan, of_other_data, loader, self.is_indexed or loaders.batch_sampler_of(loader) is None)
        with contextlib.suppress(Exception):  # a key may not pickle, and then each trial scans
            self._scans[key] = pickle.dumps((split, scan))
        return scan

    def _holds_batches(self, loader: DataLoader, scan: Scan) -> bool:
        """As its samples, which a trial of another size then cannot use."""
        if batch_size_of(loader) != 1 or not len(scan.weights) or scan.heaviest is None:
            return False
        return self.trains or any(best[0][0] == self._size for best in scan.heaviest.champions.values())

    def _has_changed(self, loader: DataLoader) -> bool:
        assert self.scan is not None
        if self._selection and selection_of(loader) != self._selection:
            return True
        if not heaviest_keys(self.scan):
            return self._may_have_other_samples(loader)
        if self._is_new(loader.dataset):
            return True
        reread = reread_saved(loader, self.scan)
        return reread[:1] > self._reread[:1] or (reread != self._reread and not self._is_only_shuffled)

    def _may_have_other_samples(self, loader: DataLoader) -> bool:
        """Where none can be read again to tell."""
        scan = self.scan
        if scan is None or scan.is_augmented or not (scan.complete and scan.has_keys) or self._is_only_shuffled:
            return False
        return self._is_new(loader.dataset) or state_of(loader) != self._state

    def _is_new(self, dataset: object) -> bool:
        """A new list can take the address of the old."""
        return self._dataset() is not dataset if hasattr(dataset, "__weakref__") else id(dataset) != self._dataset_id


def batch_size_of(loader: DataLoader) -> int | None:
    return getattr(loaders.unwrapped(loader.batch_sampler), "batch_size", None) or loader.batch_size

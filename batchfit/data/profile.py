"""Look at a workload's loaders before the first trial."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from batchfit.core.errors import InputError
from batchfit.core.requests import DataFacts
from batchfit.core.settings import Settings
from batchfit.data import batches, loaders
from batchfit.data.loaders import Loader
from batchfit.data.one_shot import batches_of
from batchfit.data.scan import Scan, scan_batches, scan_samples
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.report import messages
from batchfit.report.lightning import IGNORED_SIZE

# Budgets up to two million times the first; batches that give a mean.
_BUDGET_SHIFTS, _BUDGET_BATCHES = range(0, 24, 3), 1000
_SPARE = 1.5  # on the time that a whole scan is projected to take
LoadersAt = Callable[[int], Sequence[Loader]]


@dataclass(frozen=True)
class DataProfile:
    """What one look at the data found. It is made once, and serves every trial in every worker."""

    facts: DataFacts
    scans: dict[str, list[Scan]]  # by the data's name, one for each loader
    training: BatchShapes
    evaluation: BatchShapes


def profile_data(
    data: Mapping[str, LoadersAt], settings: Settings, exact: bool = True, epochs: float | None = None
) -> DataProfile:
    """The first of the data is that whose size is searched. Unless ``exact``, its loader need not take that size.

    ``epochs`` are those of the real run. Without them, it is taken to be long.
    """
    small = max(settings.smallest_size, 2, 1 if exact else settings.world_size)
    large = 3 * small
    scans: dict[str, list[Scan]] = {}
    warnings: list[str] = []
    unseen: list[str] = []
    main = next(iter(data))
    pairs = {name: list(zip(at(small), at(large), strict=True)) for name, at in data.items()}
    for name, named_pairs in pairs.items():
        seconds = settings.scan_seconds and settings.scan_seconds / max(1, len(named_pairs))
        scans[name] = []
        for loader, larger_loader in named_pairs:
            if loaders.collates_samples(loader):
                trusts_order = settings.world_size == 1 and loaders.is_plain(loader)
                scan = scan_samples(loader, seconds, trusts_order, epochs, name)
            else:
                scan = scan_batches(larger_loader, seconds, name)
            _find_size_axis(scan, loader, larger_loader, small, large)
            scans[name].append(scan)
        unseen += [partial_scan_warning(name, scan, seconds) for scan in scans[name] if not scan.complete]

    if not pairs[main] or any(scan.length == 0 for scan in scans[main]):
        raise InputError(f"{main} is empty.")
    searched = longest(scans[main])
    loader = pairs[main][searched][0]
    scan = scans[main][searched]
    if len(pairs[main]) == 1 and scan.size_axis is None:
        scan.whole_size = _whole_budget(data[main], pairs[main][0][1], large)
    if not scan.whole_size:
        warnings += _check_size_is_followed(main, pairs[main], scans[main], small, large, exact)
    champions = scan.heaviest.distinct_champions() if scan.heaviest and len(scan.weights) else []
    facts = DataFacts(
        length=_length_per_rank(loader, scan.whole_size or scan.length, settings.world_size),
        keeps_last_batch=(sampler := loaders.batch_sampler_of(loader)) is not None and not sampler.drop_last,
        warnings=tuple(warnings),
        unseen=tuple(unseen),
        stretch=max(one.stretch for found in scans.values() for one in found),
        heaviest_sample=f"sample {champions[0].position} ({champions[0].shapes})" if champions else "",
        ordered_data=main if scan.true_order else "",
    )
    others = [one for name, found in scans.items() if name != main for one in found]
    training = shapes_of(scans[main], facts.length if facts.keeps_last_batch else None)
    return DataProfile(facts, scans, training, shapes_of(others, others[longest(others)].length if others else None))


def longest(scans: Sequence[Scan]) -> int:
    """Of several loaders, the one that must fill its batches."""
    return max(range(len(scans)), key=lambda index: scans[index].length or float("inf"))


def shapes_of(scans: Sequence[Scan], length: int | None) -> BatchShapes:
    return BatchShapes(
        shapes_vary=any(len(scan.weights) or scan.heaviest is None for scan in scans),
        fields=tuple(field for scan in scans for field in scan.fields),
        shuffled=all(scan.order == "random" or scan.has_independent_draws for scan in scans),
        fixed_order=all(scan.order == "fixed" for scan in scans),
        length=length,
        axes=scans[0].axes if len(scans) == 1 and not scans[0].whole_size else (),  # a budget is no count of samples
        true_order=scans[0].true_order if len(scans) == 1 else None,
        record_shares=scans[0].record_shares if len(scans) == 1 else (),
    )


def _find_size_axis(scan: Scan, loader: Loader, larger_loader: Loader, small: int, large: int) -> None:
    if scan.length != 0 and not loaders.is_plain(loader):
        first = _first_extents(loader)
        larger = _first_extents(larger_loader)
        if first is None or larger is None:
            scan.length = 0 if first is None else scan.length
        else:
            shows_size = (axis for axis, length in first.items() if length == small and larger.get(axis) == large)
            scan.size_axis = next((axis for axis in shows_size if axis[1] >= 0), None)


def _whole_budget(loaders_at: LoadersAt, loader: Loader, size: int) -> int | None:
    """Where the batches show that the size is a budget, of tokens say: about the one that holds all the data."""
    if not loaders.collates_samples(loader) or loaders.is_resizable(loader):
        return None
    first_mean = None
    for budget in (size << shift for shift in _BUDGET_SHIFTS):
        larger = loader if budget == size else loaders_at(budget)[0]
        assert isinstance(larger, DataLoader)
        counts = [len(list(keys)) for keys in itertools.islice(loaders.index_batches(larger), _BUDGET_BATCHES)]
        if not counts or max(counts) > budget / 2:
            return None
        mean = sum(counts) / len(counts)
        samples = loaders.length_of(larger.dataset)
        first_mean = first_mean or mean
        if samples and mean > 2 * first_mean:  # else it may ignore the size, or make a batch of each sample so far
            return int(budget * samples / mean)
    return None


def _first_extents(loader: Loader) -> dict[batches.Axis, int] | None:
    return next((batches.extents(batch)[0] for batch in batches_of(loader)), None)


def _check_size_is_followed(
    name: str, pairs: list[tuple[Loader, Loader]], scans: list[Scan], small: int, large: int, exact: bool
) -> list[str]:
    complaint = ""
    for (loader, larger_loader), scan in zip(pairs, scans, strict=True):
        if scan.size_axis is not None:
            return []
        sizes = loaders.batch_size_of(loader), loaders.batch_size_of(larger_loader)
        if loaders.is_plain(loader):
            if sizes == (small, large):
                return []
            complaint = f"asked for {small} and {large}, it made batches of {sizes[0]} and {sizes[1]}"
            if not exact and sizes[0] != sizes[1]:
                return [messages.DERIVED_SIZE.format(name=name, seen=complaint)]
        elif _first_extents(loader) != _first_extents(larger_loader) or (scan.length or large) <= small:
            return []
        else:
            complaint = f"asked for {small} and {large}, it made the same batch shapes"
    if not exact:
        return [IGNORED_SIZE]
    raise InputError(f"The {name} loader does not follow the batch size: {complaint}.")


def _length_per_rank(loader: Loader, length: int | None, world_size: int) -> int | None:
    if length is None or not isinstance(loader, DataLoader):
        return length
    if isinstance(loader.dataset, IterableDataset) and torch.distributed.is_initialized():
        return length  # a stream shards itself
    return length if isinstance(loaders.sampler_of(loader), DistributedSampler) else max(1, length // world_size)


def partial_scan_warning(name: str, scan: Scan, seconds: float | None) -> str:
    """``seconds`` is the limit that the user gave, if any."""
    if scan.heaviest is None:
        read = f"{scan.samples_read:,} batches without reaching the end"
    elif scan.length:
        read = f"{scan.samples_read:,} of {scan.length:,} samples"
    else:
        read = f"{scan.samples_read:,} samples without reaching the end"
    if scan.length:
        needed = math.ceil(_SPARE * scan.took_seconds * scan.length / max(1, scan.samples_read))
        remedy = f"To read them all, pass scan_seconds={needed}."
    else:
        remedy = "If it has an end, raise scan_seconds; if not, size on a finite part that has its largest samples."
    limit = f"scan_seconds={seconds:g}" if seconds and scan.took_seconds >= seconds else f"{scan.took_seconds:.0f} s"
    return f"The scan of {name} was partial: in {limit} it read {read}, and the others may be larger. {remedy}"

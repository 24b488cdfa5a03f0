"""The arguments of ``find_bucket_sizes`` as a workload. Each request says which ranges to run."""

import math
from array import array
from dataclasses import replace

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from batchfit.core.bucket_sampler import BucketSampler
from batchfit.core.errors import InputError
from batchfit.core.requests import DataFacts
from batchfit.core.settings import Settings
from batchfit.data import loaders
from batchfit.data.mixed_batches import MixedOrder, MixedSource
from batchfit.data.profile import DataProfile, LoadersAt, profile_data, shapes_of
from batchfit.data.scan import Scan, scan_samples
from batchfit.data.source import BatchSource
from batchfit.report import buckets_text as prose
from batchfit.trial.workload import RealRun, TrialContext
from batchfit.workloads.user import UserWorkload


class BucketedWorkload(UserWorkload):
    def profile(self, settings: Settings, device: torch.device) -> DataProfile:
        data = self._data()
        scan = scan_samples(_in_order(data["data"]), math.inf, trusts_order=True)
        _check_lengths_are_known(scan)
        others = list[Scan]()
        of_others = DataFacts()
        if data["val_data"](2):
            found = profile_data({"val_data": data["val_data"]}, settings)
            # Replays take a true order at the trial's size, which is not theirs.
            others = [replace(one, true_order=None) for one in found.scans["val_data"]]
            of_others = found.facts
        columns = scan.true_order.lengths.T.tolist() if scan.true_order else []
        lengths = {prose.field_name(*axis): array("q", column) for axis, column in zip(scan.axes, columns, strict=True)}
        facts = DataFacts(
            scan.length,
            warnings=of_others.warnings,
            unseen=of_others.unseen,
            stretch=of_others.stretch,
            sample_lengths=lengths,
        )
        return DataProfile(
            facts, {"data": [scan], "val_data": others}, shapes_of([scan], None), shapes_of(others, None)
        )

    def _real_loaders(self, data: dict[str, LoadersAt], run: RealRun) -> tuple[loaders.Loader, list[loaders.Loader]]:
        assert run.ranges is not None
        mixture = run.ranges.mixture
        rank = torch.distributed.get_rank() if run.world_size > 1 else 0
        sampler = BucketSampler(run.ranges.range_of_sample, mixture.sizes(run.size), 0, rank, run.world_size)
        loader = loaders.altered(_in_order(data["data"]), batch_size=None, batch_sampler=sampler)
        return loader, list(data["val_data"](mixture.evaluation_size(run.size)))

    def _source(self, loaders_at: LoadersAt, trial: TrialContext) -> tuple[BatchSource, int | None]:
        request = trial.request
        profile = trial.profile
        scan = trial.profile.scans["data"][0]
        assert request.mixture is not None
        order = MixedOrder.of(scan, request.mixture)
        evaluation_size = request.mixture.evaluation_size(request.size)
        trial.notes.shapes = (
            replace(profile.training, true_order=order, is_mixture=True, fixed_order=False, shuffled=True),
            replace(profile.evaluation, size_share=evaluation_size / request.size),
        )
        source = MixedSource(_in_order(loaders_at), scan, order, request.size, only_worst=not request.validation)
        # A probe measures one shape of the training data, and nothing else.
        return source, evaluation_size if request.validation else None


def _in_order(loaders_at: LoadersAt) -> DataLoader:
    loader = loaders_at(2)[0]
    if not loaders.is_plain(loader) or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        raise InputError(prose.NEEDS_INDEXED_DATA)
    sampler = loaders.sampler_of(loader)
    count = loaders.length_of(loader.dataset)
    if count is None:
        raise InputError(prose.NEEDS_INDEXED_DATA)
    if type(sampler) not in (RandomSampler, SequentialSampler, DistributedSampler):
        raise InputError(
            f"data has a {type(sampler).__name__}, and the buckets' sampler would replace it with one that yields "
            "every sample once. To train on some of the samples, pass a loader over a Subset."
        )
    return loaders.altered(loader, batch_size=2, batch_sampler=BatchSampler(SequentialSampler(range(count)), 2, False))


def _check_lengths_are_known(scan: Scan) -> None:
    if not scan.length:
        raise InputError("data is empty.")
    if len(scan.weights) and (scan.random_collate or scan.order != "fixed"):
        raise InputError(
            "data gave a sample another shape when it was read or collated again, so no range can be sure to hold it. "
            "Crop and resize at random after the batch is made, or use find_batch_size."
        )
    if len(scan.weights) and not scan.true_order:
        raise InputError(
            "The samples' shapes vary, but not in one to three lengths of the collated batch. Pass a DataLoader with "
            "the collate function that pads them: data=DataLoader(dataset, collate_fn=...)."
        )

"""``find_bucket_sizes``."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from batchfit.api import with_launched_ranks
from batchfit.buckets.search import BucketSearch
from batchfit.core.mixture import LengthRange, Mixture
from batchfit.core.settings import Paths, Settings
from batchfit.data.length_ranges import members_of
from batchfit.devices.backends import resolve_device
from batchfit.devices.base import DeviceSpec
from batchfit.finder.following import follow
from batchfit.finder.reporting import run_search
from batchfit.finder.state import Search
from batchfit.finder.workload import open_workload
from batchfit.report import buckets_text as prose
from batchfit.report.buckets import Buckets
from batchfit.report.result import Result
from batchfit.runners.stations import RealStation
from batchfit.search.space import Space
from batchfit.trial.workload import SampleRanges
from batchfit.workloads.bucketed import BucketedWorkload
from batchfit.workloads.plain import OptimizerSource, StepFunction


def find_bucket_sizes(
    model: torch.nn.Module | Callable[[], torch.nn.Module],
    data: object,
    step: StepFunction | None = None,
    optimizer: OptimizerSource = None,
    val_data: object = None,
    task: str = "train",
    device: str | int | torch.device | None = None,
    precision: str | int | None = None,
    memory_limit: int | str | None = None,
    *,
    margin: float = 0.05,
    world_size: int = 1,
    min_size: int = 1,
    max_size: int | None = None,
    multiple_of: int = 1,
    steps: int = 3,
    timeout: float | None = None,
    isolation: str = "auto",
    progress: bool = True,
    validation_steps: int | None = None,
    scan_seconds: float | None = None,
    allow_writes: Paths | None = None,
    loop: str | None = None,
    accumulation_steps: int = 1,
) -> Buckets:
    """Find a per-device batch size for each range of lengths, so that short samples fill the memory too.

    Args:
        data: A DataLoader over an indexed dataset, with your collate function; or a function or a
            LightningDataModule that makes one. Every sample is read once.
        val_data: It runs at one size, ``val_batch_size``.
        scan_seconds: The longest time to look through ``val_data``.
        accumulation_steps: The batches that your run takes to each optimizer step.

    The other arguments, and the errors, are those of ``find_batch_size``.
    """
    settings = Settings(
        memory_limit=memory_limit,
        margin=margin,
        world_size=world_size,
        min_size=min_size,
        max_size=max_size,
        multiple_of=multiple_of,
        steps=steps,
        timeout=timeout,
        isolation=isolation,
        progress=progress,
        validation_steps=validation_steps,
        scan_seconds=scan_seconds,
        allow_writes=allow_writes,
        accumulation_steps=accumulation_steps,
    )
    workload = BucketedWorkload(model, data, step, optimizer, val_data, task, precision, loop=loop)
    space = Space.of(with_launched_ranks(settings))
    device_name = resolve_device(workload.accelerator() if device is None else device)

    def find(search: Search) -> Buckets:
        open_workload(search, workload, RealStation(DeviceSpec(device_name)))
        bucket_search = BucketSearch(search)
        scales, result, mixture = bucket_search.run()
        ranges = SampleRanges(mixture, _range_of_sample(bucket_search.lengths, mixture))
        return _buckets(search, follow(scales, workload, result, search.runner, ranges), ranges)

    return run_search(Search(space), find, prose.headline)


def _range_of_sample(lengths: np.ndarray, mixture: Mixture) -> list[int]:
    numbers = np.zeros(len(lengths), dtype=int)
    for number, keys in enumerate(members_of(lengths, mixture.bounds)):
        numbers[keys] = number
    return list(numbers.tolist())


def _buckets(search: Search, result: Result, ranges: SampleRanges) -> Buckets:
    scale = result.batch_size
    mixture = ranges.mixture
    return Buckets(
        fields=list(search.facts.sample_lengths),
        ranges=list(map(LengthRange, mixture.bounds, mixture.sizes(scale), mixture.counts)),
        range_of_sample=ranges.range_of_sample,
        token_budget=mixture.token_budget(scale),
        val_batch_size=mixture.evaluation_size(scale),
        limited_by=result.limited_by,
        validated=result.validated,
        trials=result.trials,
        warnings=result.warnings,
        assumptions=result.assumptions,
        device=result.device,
        peak_bytes=result.peak_bytes,
        budget_bytes=result.budget_bytes,
        held_back_writes=result.held_back_writes,
        protection=result.protection,
        unseen=result.unseen,
    )

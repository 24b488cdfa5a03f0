"""The Trainer's own ``evaluate``, on a few batches that take the memory of all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from batchfit.core import host
from batchfit.core.units import MIB
from batchfit.data import batches
from batchfit.data.loaders import Loader
from batchfit.data.scan import Scan
from batchfit.data.source import BatchSource
from batchfit.data.trial_loader import TrialLoader
from batchfit.report import huggingface as prose
from batchfit.report.text import first_line
from batchfit.trial.failures import classify
from batchfit.trial.workload import TrialContext
from batchfit.workloads.huggingface.gathered import Gathered
from batchfit.workloads.huggingface.loaders import evaluation_datasets, evaluation_loaders, overridden

if TYPE_CHECKING:
    from transformers import Trainer

_FEW_BATCHES = 8  # an evaluation this short is run as it is
_MOST_BATCHES = 128  # that are really run; the rest of a window is computed
_LARGE_BYTES = 16 * MIB  # less than this of gathered outputs is lost in the margin
_COPIES = 6  # the old and the new, those that are pinned, and slack for the memory of other processes


class ShortEvaluation:
    def __init__(self, trainer: Trainer, trial: TrialContext, scans: Sequence[Scan], size: int) -> None:
        self._trainer = trainer
        self._trial = trial
        self._size = size
        self._is_on_host = trial.is_on_host
        self._flush_steps = trainer.args.eval_accumulation_steps
        self._sources = {
            # What is gathered is padded to the longest sample, wherever that stands.
            name: BatchSource(loader, replace(scan, true_order=None), size, must_fill=False)
            for name, loader, scan in zip(
                evaluation_datasets(trainer), evaluation_loaders(trainer, size), scans, strict=True
            )
        }
        self._remedy = prose.LIGHTER_EVALUATION
        self._has_batches_left = True

    def run(self) -> None:
        """With no argument, as training calls it: a subclass would prepare a dataset that it is handed again."""
        trainer = self._trainer
        replaced: dict[str, object] = {
            "get_eval_dataloader": partial(self._loader, trainer.get_eval_dataloader),
            "evaluate": partial(self._excusing, "evaluate", trainer.evaluate),
        }
        if trainer.compute_metrics is not None:
            replaced["compute_metrics"] = partial(self._excusing, "compute_metrics", trainer.compute_metrics)
        try:
            with overridden(trainer, **replaced):
                trainer.evaluate()
        finally:
            trainer.args.eval_accumulation_steps = self._flush_steps

    def _excusing(self, name: str, function: Callable[..., object], *arguments: object, **named: object) -> object:
        """Code that scores the predictions may rightly insist on having all of them."""
        try:
            return function(*arguments, **named)
        except Exception as error:
            failure = classify(error, self._trial.device)
            if not failure.is_fatal:
                self._trial.notes.remedy = self._remedy
                raise
            if self._has_batches_left or failure.ruins_process:
                raise
            said = first_line(failure.message).rstrip(".") + "."
            self._trial.notes.unseen.append(prose.FAILED_AFTER_BATCHES.format(name=name, error=said))
            return {}

    def _loader(self, own: Callable[..., Loader], eval_dataset: Any = None) -> Loader:
        datasets = evaluation_datasets(self._trainer)
        for name, source in self._sources.items():
            if eval_dataset is datasets[name] or (isinstance(eval_dataset, str | None) and eval_dataset == name):
                self._has_batches_left = True
                return TrialLoader(partial(self._batches, source), source.loader, 0)
        return own(eval_dataset)

    def _batches(self, source: BatchSource) -> Iterator[object]:
        # Taken at once, they are one step to the replays. Those reorder steps, which would tear apart what is gathered.
        taken = [batch for (batch,) in self._trial.schedule.evaluation([source])]
        with Gathered().watching() as gathered:
            for batch in self._chosen(source, taken, gathered) if taken else ():
                yield batches.move(batch, self._trainer.args.device)
        self._remedy = self._remedy if self._is_on_host else prose.LIGHTER_EVALUATION
        self._has_batches_left = False

    def _chosen(self, source: BatchSource, taken: list[object], gathered: Gathered) -> Iterator[object]:
        per_batch = source.size * self._trial.world_size
        count = (source.scan.length or source.scan.samples_read or per_batch) / per_batch
        # On the CPU, moving the predictions to the host frees nothing.
        window = count if self._is_on_host else min(count, self._flush_steps or math.inf)
        self._trainer.args.eval_accumulation_steps = None if self._is_on_host else self._flush_steps

        yield taken[0]
        # All that is gathered is padded to the longest.
        weights = [batches.extents(batch)[1] or 1 for batch in taken]
        batch_bytes = gathered.added_bytes * max(weights) / weights[0]
        window_bytes = round(batch_bytes * max(1, window))
        self._describe(source, round(window * per_batch), window_bytes, round(batch_bytes * count))
        served = max(3, len(taken))
        if window_bytes > _LARGE_BYTES and _is_crowded(self._trial, window_bytes):
            # Each join leaves a block that a batch's logits can pin. Only the real sequence shows if that happens.
            served = max(served, min(math.ceil(min(count, 2 * window)), _MOST_BATCHES))
        if count <= max(served, _FEW_BATCHES) and source.scan.length and self._trial.world_size == 1:
            yield from itertools.islice(source.loader, 1, None)
            return
        if window > served:
            gathered.grow(window - served)
        yield from itertools.islice(itertools.chain(taken[1:], iter(source.ordinary, None)), served - 1)
        if window > served and not (self._is_on_host and window_bytes > _LARGE_BYTES):  # scoring counts too, there
            gathered.keep(served / window)

    def _describe(self, source: BatchSource, samples: int, window_bytes: int, total_bytes: int) -> None:
        notes = self._trial.notes
        is_large = window_bytes > _LARGE_BYTES
        notes.assumptions.append(prose.describe_evaluation(self._size, samples, window_bytes if is_large else 0))
        if is_large and samples > source.size * self._trial.world_size:
            self._remedy = prose.gathered_remedy(samples, window_bytes, self._is_on_host)
        if source.scan.length is None and self._trainer.compute_metrics is not None:
            notes.unseen.append(prose.UNKNOWN_LENGTH.format(samples=source.scan.samples_read))
        if not self._is_on_host and 2 * total_bytes > (available := host.available_bytes()):
            notes.warnings.append(prose.too_much_for_host(total_bytes, available))


def _is_crowded(trial: TrialContext, gathered_bytes: int) -> bool:
    """Whether the allocator's cache could run out of room for the copies that joining leaves behind."""
    device = trial.device
    if device.type != "cuda" or trial.world_size > 1:  # ranks must agree on the number of batches
        return device.type != "cpu"
    allowed = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.get_device_properties(device).total_memory
    return _COPIES * gathered_bytes > allowed - torch.cuda.memory_allocated(device)

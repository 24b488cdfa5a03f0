"""The Trainer's own ``evaluate``, on a few batches that take the memory of all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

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

_RUN_WHOLE_UP_TO = 8  # batches
_LARGE_BYTES = 16 * MIB
# A batch's logits can pin the block that the predictions have just left, and that takes a few batches to show.
_BATCHES_WHEN_LARGE = 6


class ShortEvaluation:
    def __init__(self, trainer: Trainer, trial: TrialContext, scans: Sequence[Scan], size: int) -> None:
        self._trainer, self._trial, self._size = trainer, trial, size
        self._on_cpu = trial.device.type == "cpu"
        self._flush_steps = trainer.args.eval_accumulation_steps
        self._sources = {
            name: BatchSource(loader, scan, size, must_fill=False)
            for name, loader, scan in zip(
                evaluation_datasets(trainer), evaluation_loaders(trainer, size), scans, strict=True
            )
        }
        self._remedy, self._has_batches_left = prose.LIGHTER_EVALUATION, True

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
            failure = classify(error, self._on_cpu)
            if not failure.is_fatal:
                self._trial.notes.remedy = self._remedy
                raise
            if self._has_batches_left or failure.ruins_process:
                raise
            said = first_line(failure.message).rstrip(".") + "."
            self._trial.notes.warnings.append(prose.FAILED_AFTER_BATCHES.format(name=name, error=said))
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
        self._remedy = self._remedy if self._on_cpu else prose.LIGHTER_EVALUATION
        self._has_batches_left = False

    def _chosen(self, source: BatchSource, taken: list[object], gathered: Gathered) -> Iterator[object]:
        per_batch = source.size * self._trial.world_size
        count = (source.scan.length or source.scan.samples_read or per_batch) / per_batch
        # On the CPU, moving the predictions to the host frees nothing.
        window = count if self._on_cpu else min(count, self._flush_steps or math.inf)
        self._trainer.args.eval_accumulation_steps = None if self._on_cpu else self._flush_steps
        runs_whole = count <= _RUN_WHOLE_UP_TO and source.scan.length and self._trial.world_size == 1
        # The worst first, since all that is gathered is padded to the longest.
        order = iter(source.loader) if runs_whole else itertools.cycle([*taken[1:-1], taken[0], taken[-1]])

        yield next(order)
        window_bytes = round(gathered.added_bytes * max(1, window))
        self._describe(source, round(window * per_batch), window_bytes, round(gathered.added_bytes * count))
        if runs_whole:
            yield from order
            return
        is_large = window_bytes > _LARGE_BYTES
        served = max(len(taken), 3, _BATCHES_WHEN_LARGE * is_large)
        if window > served:
            gathered.grow(window - served)
        yield from itertools.islice(order, served - 1)
        if window > served and not (self._on_cpu and is_large):  # there, scoring them takes the device's memory too
            gathered.keep(served / window)

    def _describe(self, source: BatchSource, samples: int, window_bytes: int, total_bytes: int) -> None:
        notes, is_large = self._trial.notes, window_bytes > _LARGE_BYTES
        notes.assumptions.append(prose.describe_evaluation(self._size, samples, window_bytes * is_large))
        if is_large and samples > source.size * self._trial.world_size:
            self._remedy = prose.gathered_remedy(samples, window_bytes, self._on_cpu)
        if source.scan.length is None and self._trainer.compute_metrics is not None:
            notes.warnings.append(prose.UNKNOWN_LENGTH.format(samples=source.scan.samples_read))
        if not self._on_cpu and 2 * total_bytes > (available := host.available_bytes()):
            notes.warnings.append(prose.too_much_for_host(total_bytes, available))

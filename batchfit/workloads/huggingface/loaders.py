"""A Trainer's own loaders, before Accelerate has wrapped them, so that their samples can be scanned."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from batchfit._compat.transformers import forget_evaluation_loaders, set_evaluation_size, set_training_size
from batchfit.data import loaders
from batchfit.data.loaders import Loader

if TYPE_CHECKING:
    from transformers import Trainer

# sentence-transformers deals these batches anew in every epoch, so any two samples can meet.
_RESHUFFLING_SAMPLERS = ("NoDuplicatesBatchSampler", "GroupByLabelBatchSampler")


@contextlib.contextmanager
def overridden(owner: object, **attributes: object) -> Iterator[None]:
    """On that one instance, whether or not it has attributes of its own by those names."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(own)


def training_loaders(trainer: Trainer, size: int) -> list[Loader]:
    set_training_size(trainer, size)
    with _unprepared(trainer):
        return [_with_plain_sampler(trainer.get_train_dataloader())]


def evaluation_datasets(trainer: Trainer) -> dict[str | None, object]:
    """By what ``get_eval_dataloader`` takes for each."""
    datasets = trainer.eval_dataset
    return {} if datasets is None else dict(datasets) if isinstance(datasets, dict) else {None: datasets}


def evaluation_loaders(trainer: Trainer, size: int) -> list[Loader]:
    set_evaluation_size(trainer, size)
    with _unprepared(trainer):
        found = [_with_plain_sampler(trainer.get_eval_dataloader(name)) for name in evaluation_datasets(trainer)]
    forget_evaluation_loaders(trainer)
    return found


def _unprepared(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    def as_it_is(loader: Loader, *_: object, **__: object) -> Loader:
        return loader

    return overridden(trainer.accelerator, prepare=as_it_is, prepare_data_loader=as_it_is)


def _with_plain_sampler(loader: Loader) -> Loader:
    """Under a custom batch sampler, the worst batch would be looked for in one epoch's batches only."""
    if not isinstance(loader, DataLoader) or loaders.is_resizable(loader):
        return loader
    batches = loader.batch_sampler
    if not isinstance(batches, BatchSampler):
        return loader
    if type(batches).__iter__ is BatchSampler.__iter__:
        # A subclass may change the order from one epoch to the next, so that it is not taken as fixed.
        sampler = list(batches.sampler) if isinstance(batches.sampler, SequentialSampler) else batches.sampler
    elif type(batches).__name__ in _RESHUFFLING_SAMPLERS:
        sampler = RandomSampler(range(loaders.length_of(loader.dataset) or 0))
    else:
        return loader
    return loaders.altered(loader, batch_sampler=BatchSampler(sampler, batches.batch_size, batches.drop_last))

"""Turn what the user passed as data into a loader of any size."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from batchfit._compat.training import attributes_without_workers
from batchfit.core.errors import InputError
from batchfit.data.numpy_if_present import NumpyArray

Loader = Iterable[object]  # of batches; often a DataLoader
Collate = Callable[[list[object]], object]
FUNCTION_FORM = "{argument}=lambda batch_size: DataLoader(dataset, batch_size=batch_size, ...)"
_STANDS_FOR_SHUFFLING = "batchfit_stands_for_shuffling"


def lightning_instance(value: object, class_name: str) -> str | None:
    """The Lightning package whose class the value is an instance of. Imports nothing."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if isinstance(value, getattr(sys.modules.get(package), class_name, ())):
            return package
    return None


def defines(owner: object, hook: str) -> bool:
    """Whether a Lightning module or datamodule has its own version of the hook."""
    return not getattr(getattr(owner, hook), "__qualname__", "").startswith(("DataHooks.", "LightningModule."))


def is_dataset(data: object) -> bool:
    if isinstance(data, torch.utils.data.Dataset):
        return True
    is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return is_indexable and not isinstance(data, (str, bytes, Mapping, type, torch.nn.Module))


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def describe_loader(loader: DataLoader) -> str:
    """What tells a program's loaders apart, and is the same in each of its runs."""
    return f"{type(loader.dataset).__name__} of {length_of(loader.dataset)}, {type(loader.sampler).__name__}"


def check_data(data: object, argument: str) -> None:
    form = FUNCTION_FORM.format(argument=argument)
    if isinstance(data, DataLoader):
        if not is_resizable(data):
            sampler = data.batch_sampler
            cause = "batch_size=None" if sampler is None else f"a custom batch_sampler ({type(sampler).__name__})"
            raise InputError(
                f"{argument} is a DataLoader with {cause}, so its size cannot be changed. "
                f"Pass a function that builds it: {form}"
            )
        data = data.dataset
    elif isinstance(data, (list, tuple)) and any(isinstance(item, DataLoader) for item in data[:1]):
        raise InputError(f"{argument} holds several loaders. Pass one, or a function that builds one: {form}")
    elif (
        isinstance(data, tuple) and 1 < len(data) <= 3 and all(isinstance(x, (torch.Tensor, NumpyArray)) for x in data)
    ):
        raise InputError(f"{argument} is a tuple of tensors. Pass torch.utils.data.TensorDataset(*{argument}).")
    elif lightning_instance(data, "LightningDataModule"):
        return
    elif not is_dataset(data):
        if callable(data) and not isinstance(data, torch.nn.Module):
            return
        kind = "a one-shot iterator" if isinstance(data, Iterator) else f"of type {type(data).__name__}"
        raise InputError(
            f"{argument} is {kind}. Pass a Dataset, a DataLoader, a LightningDataModule or a function: {form}"
        )
    if length_of(data) == 0:
        raise InputError(f"{argument} is empty.")


def loader_at(data: Any, size: int, argument: str) -> Loader:
    """A new loader of that size."""
    if isinstance(data, DataLoader):
        check_data(data, argument)
        return resized(data, size)
    if is_dataset(data):
        # How the real run orders the samples is unknown; shuffling is the usual and the more demanding case.
        return DataLoader(data, size, sampler=None if isinstance(data, IterableDataset) else _as_if_shuffled(data))
    loader = data(size)
    if not isinstance(loader, IterableDataset) and not hasattr(loader, "__iter__"):
        raise InputError(f"The {argument} function must return a loader, but it returned a {type(loader).__name__}.")
    if isinstance(loader, DataLoader) and repeats_for_ever(loader.batch_sampler):
        return as_base_class(loader)
    return _Restarting(data, size) if isinstance(loader, Iterator) else loader


def _as_if_shuffled(dataset: Any) -> RandomSampler:
    """Drawing with replacement spares each trial a permutation of the whole dataset."""
    sampler = RandomSampler(dataset, replacement=True)
    vars(sampler)[_STANDS_FOR_SHUFFLING] = True
    return sampler


def stands_for_shuffling(sampler: object) -> bool:
    return hasattr(sampler, _STANDS_FOR_SHUFFLING)


@dataclass
class _Restarting:
    """A generator goes through the data once; each further pass asks for a new one."""

    make: Callable[[int], Iterator[object]]
    size: int

    def __iter__(self) -> Iterator[object]:
        return self.make(self.size)


def is_resizable(loader: object) -> TypeGuard[DataLoader]:
    return batch_sampler_of(loader) is not None


def is_plain(loader: object) -> TypeGuard[DataLoader]:
    """Whether its batches are just what its collate function makes of ``batch_size`` samples."""
    return is_resizable(loader) and type(loader).__iter__ is DataLoader.__iter__


def resized(loader: DataLoader, size: int) -> DataLoader:
    batches = loader.batch_sampler
    assert isinstance(batches, BatchSampler)
    return altered(loader, batch_size=size, batch_sampler=BatchSampler(batches.sampler, size, batches.drop_last))


def altered(loader: DataLoader, **attributes: object) -> DataLoader:
    """A copy, not a call of the constructor: a subclass may take any arguments. DataLoader forbids setattr."""
    if repeats_for_ever(loader.batch_sampler):  # a copy would go on with the original's iterator
        return as_base_class(loader, **attributes)
    duplicate = copy.copy(loader)
    vars(duplicate).update(attributes_without_workers(loader), **attributes)
    return duplicate


def as_base_class(loader: DataLoader, **attributes: object) -> DataLoader:
    """A copy without what a subclass's own ``__iter__`` does to the batches."""
    plain = object.__new__(DataLoader)
    vars(plain).update(attributes_without_workers(loader), batch_sampler=unwrapped(loader.batch_sampler))
    vars(plain).update(attributes)
    return plain


def batch_sampler_of(loader: object) -> BatchSampler | None:
    """PyTorch's own, whose size can be changed."""
    sampler = loader.batch_sampler if isinstance(loader, DataLoader) else None
    return sampler if type(sampler) is BatchSampler else None


def repeats_for_ever(batch_sampler: object) -> bool:
    """As in timm's and YOLO's loaders, which keep one iterator, and its workers, through all epochs."""
    return type(getattr(batch_sampler, "sampler", None)) is BatchSampler and not isinstance(batch_sampler, Sized)


def unwrapped(batch_sampler: Any) -> object:
    """Of one epoch and all ranks. Accelerate wraps it, to give each rank its share of the batches."""
    if repeats_for_ever(batch_sampler):
        return batch_sampler.sampler
    inner = getattr(batch_sampler, "batch_sampler", None)
    is_whole = type(inner) is BatchSampler and not getattr(batch_sampler, "split_batches", False)
    return inner if is_whole else batch_sampler


def index_batches(loader: DataLoader) -> Iterable[Any]:
    """Asking whether a batch sampler is true would ask for its length, which it may not have."""
    return () if loader.batch_sampler is None else loader.batch_sampler


def batch_size_of(loader: object) -> int | None:
    return None if (sampler := batch_sampler_of(loader)) is None else sampler.batch_size


def collates_samples(loader: object) -> TypeGuard[DataLoader]:
    """Whether the loader makes batches out of single samples, which can then be chosen freely."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def sampler_of(loader: DataLoader) -> Iterable[object] | None:
    """What yields the indices of single samples; None under a custom batch sampler."""
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None


def collate(loader: DataLoader, samples: list[object]) -> object:
    """One batch of these samples, made as the loader would make it."""
    if type(loader).__iter__ is DataLoader.__iter__:
        return loader.collate_fn(samples)
    # The subclass may do more to a batch than collate it.
    collate_fn: Collate = loader.collate_fn
    one_batch = altered(
        loader,
        collate_fn=lambda _: collate_fn(samples),
        batch_sampler=[next(iter(index_batches(loader)))[:1]],
        num_workers=0,
        persistent_workers=False,
        timeout=0,
    )
    return next(iter(one_batch))

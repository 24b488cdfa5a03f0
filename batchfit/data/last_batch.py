"""An epoch's short last batch, for which a compiled model is compiled and tuned once more."""

from torch.utils.data import DataLoader

from batchfit.data import loaders


def last_batch_size(loader: loaders.Loader, length: int | None) -> int:
    """0 if the epoch has no short batch after a full one, or none can be made."""
    if not loaders.is_plain(loader) or (sampler := loaders.batch_sampler_of(loader)) is None or sampler.drop_last:
        return 0
    left = length % sampler.batch_size if length and length > sampler.batch_size > 2 else 0
    return left and max(2, left)  # BatchNorm refuses a lone sample, and the search has its own rule for that


def short_batches(loader: loaders.Loader, size: int) -> DataLoader:
    assert loaders.is_plain(loader)
    workers = {"num_workers": min(1, loader.num_workers), "persistent_workers": False}
    return loaders.altered(loaders.resized(loader, size), **workers)

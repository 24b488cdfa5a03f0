"""Lightning's ways of giving data: the batch size attribute, and loaders nested in containers."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from batchfit._compat.lightning import combining_mode, nested_like
from batchfit.data import loaders
from batchfit.data.loaders import Loader

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule
    from lightning.pytorch.utilities import CombinedLoader


def _holders(module: LightningModule, datamodule: LightningDataModule | None, name: str) -> list[Any]:
    owners = [owner for owner in (module, datamodule) if owner is not None]
    hparams = [owner.hparams for owner in owners if name in getattr(owner, "hparams", ())]
    return [owner for owner in owners if hasattr(owner, name)] + hparams


def has_size(module: LightningModule, datamodule: LightningDataModule | None, name: str) -> bool:
    return bool(_holders(module, datamodule, name))


def current_size(module: LightningModule, datamodule: LightningDataModule | None, name: str) -> object:
    """The datamodule's before the module's, as Lightning reads it."""
    holders = _holders(module, datamodule, name)
    found = [holder for holder in holders if holder is datamodule or holder is getattr(datamodule, "hparams", None)]
    holder = (found or holders or [{}])[0]
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name)


def set_size(module: LightningModule, datamodule: LightningDataModule | None, name: str, size: int) -> None:
    """Everywhere that Lightning's own Tuner sets it."""
    for holder in _holders(module, datamodule, name):
        if isinstance(holder, dict):
            holder[name] = size
        else:
            setattr(holder, name, size)


def skip_set_up(datamodule: object) -> object:
    vars(datamodule).update(dict.fromkeys(("prepare_data", "setup"), lambda *_, **__: None))
    return datamodule


@dataclass(frozen=True)
class LoaderTree:
    """One loader, a list or dict of them, or a CombinedLoader."""

    package: str
    combined: CombinedLoader

    @classmethod
    def of(cls, given: object, package: str, training: bool) -> LoaderTree:
        kind = importlib.import_module(f"{package}.utilities").CombinedLoader
        return cls(
            package, given if isinstance(given, kind) else kind(given, "max_size_cycle" if training else "sequential")
        )

    @property
    def loaders(self) -> list[Loader]:
        return list(self.combined.flattened)

    @property
    def is_sequential(self) -> bool:
        return combining_mode(self.combined) == "sequential"

    def shaped(self, items: Sequence[object]) -> object:
        """The items, nested as the loaders are."""
        return nested_like(self.combined, items)

    def replaced(self, function: Callable[[Loader], Loader]) -> CombinedLoader:
        return type(self.combined)(
            self.shaped([function(loader) for loader in self.loaders]), combining_mode(self.combined)
        )


def resized_loaders(given: object, package: str, size: int) -> object:
    """Loaders that were passed straight to the Trainer, rebuilt. One whose size is not its own to change stays."""
    tree = LoaderTree.of(given, package, training=False)
    rebuilt = tree.replaced(lambda loader: loaders.resized(loader, size) if loaders.is_resizable(loader) else loader)
    return rebuilt if tree.combined is given else rebuilt.iterables


def within_length(loader: Loader, length: int | None) -> Loader:
    """A loader whose one batch is all of the data, as one of just that size: the batch then counts as full."""
    sampler = loaders.batch_sampler_of(loader)
    if loaders.is_resizable(loader) and sampler is not None and length and sampler.batch_size > length:
        return loader if sampler.drop_last else loaders.resized(loader, length)
    return loader

"""Lightning's ways of giving data: the batch size attribute, and loaders nested in containers."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from batchfit.workloads import loaders


def _holders(module: Any, datamodule: Any, name: str) -> list[Any]:
    owners = [owner for owner in (module, datamodule) if owner is not None]
    hparams = [owner.hparams for owner in owners if name in getattr(owner, "hparams", ())]
    return [owner for owner in owners if hasattr(owner, name)] + hparams


def has_size(module: Any, datamodule: Any, name: str) -> bool:
    return bool(_holders(module, datamodule, name))


def set_size(module: Any, datamodule: Any, name: str, size: int) -> None:
    """Everywhere that Lightning's own Tuner sets it."""
    for holder in _holders(module, datamodule, name):
        if isinstance(holder, dict):
            holder[name] = size
        else:
            setattr(holder, name, size)


@dataclass(frozen=True)
class Nest:
    """One loader, a list or dict of them, or a CombinedLoader."""

    package: str
    combined: Any

    @classmethod
    def of(cls, given: Any, package: str, training: bool) -> Nest:
        kind = importlib.import_module(f"{package}.utilities").CombinedLoader
        return cls(
            package, given if isinstance(given, kind) else kind(given, "max_size_cycle" if training else "sequential")
        )

    @property
    def loaders(self) -> list[Any]:
        return list(self.combined.flattened)

    @property
    def is_sequential(self) -> bool:
        return bool(self.combined._mode == "sequential")

    def shaped(self, items: Sequence[Any]) -> Any:
        """The items, nested as the loaders are."""
        from torch.utils._pytree import tree_unflatten

        return tree_unflatten(list(items), self.combined._spec)

    def replaced(self, function: Callable[[Any], Any]) -> Any:
        return type(self.combined)(self.shaped([function(loader) for loader in self.loaders]), self.combined._mode)


def resized_nest(given: Any, package: str, size: int) -> Any:
    """Loaders that were passed straight to the Trainer, rebuilt. One whose size is not its own to change stays."""
    nest = Nest.of(given, package, training=False)
    rebuilt = nest.replaced(lambda loader: loaders.resized(loader, size) if loaders.is_resizable(loader) else loader)
    return rebuilt if nest.combined is given else rebuilt.iterables

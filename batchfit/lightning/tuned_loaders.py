"""``trainer.train_dataloader`` and its kin after the Tuner, which has run nothing in the user's process."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from batchfit._compat.lightning import show_loaders
from batchfit.data.loaders import defines
from batchfit.lightning.options import package_of
from batchfit.workloads.lightning.data import LoaderTree, resized_loaders

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader

_PREFIXES = {"fit": "train", "validate": "val"}


@dataclass
class TunedLoaders:
    """They are built when first read, since that takes the user's ``setup``, which may be slow or change things."""

    trainer: Trainer
    module: LightningModule
    datamodule: LightningDataModule | None
    passed: dict[str, object]  # by the argument's name
    method: str
    size: int
    is_set_up: bool = False

    def show(self) -> None:
        if self.datamodule is not None:
            vars(self.trainer)["datamodule"] = self.datamodule
        has_val = "val_dataloaders" in self.passed or defines(self._owner, "val_dataloader")
        stages = [self.method]
        if self.method == "fit" and has_val and self.trainer.limit_val_batches != 0:
            stages.append("val")
        show_loaders(self.trainer, {stage: _OnFirstUse(self, stage) for stage in stages})

    def build(self, stage: str) -> CombinedLoader:
        package = package_of(self.trainer)
        hook = f"{_PREFIXES.get(stage, stage)}_dataloader"
        given = self.passed.get(f"{hook}s", self.passed.get("dataloaders"))
        given = getattr(self._set_up(), hook)() if given is None else resized_loaders(given, package, self.size)
        return LoaderTree.of(given, package, training=stage == "fit").combined

    @property
    def _owner(self) -> Any:
        return self.module if self.datamodule is None else self.datamodule

    def _set_up(self) -> Any:
        if not self.is_set_up:
            self._owner.trainer = self.trainer
            self._owner.prepare_data()
            self._owner.setup(stage=self.method)
            self.is_set_up = True
        return self._owner


@dataclass
class _OnFirstUse:
    """Stands where a loop keeps its CombinedLoader."""

    loaders: TunedLoaders
    stage: str

    @cached_property
    def combined(self) -> CombinedLoader:
        return self.loaders.build(self.stage)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "combined":  # copying looks for hooks, and ``build`` itself may raise
            return object.__getattribute__(self, name)
        return getattr(self.combined, name)

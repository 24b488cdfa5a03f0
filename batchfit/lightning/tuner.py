"""``Tuner``."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, cast

from batchfit._compat.dynamo import uncompiled
from batchfit._compat.lightning import SCRIPT_LAUNCHER, data_connector, tuner_arguments_check
from batchfit.core.errors import InputError
from batchfit.data.loaders import lightning_instance
from batchfit.lightning.options import TunerOptions, package_of, skips_search
from batchfit.lightning.packages import classes_named
from batchfit.lightning.tuned_loaders import TunedLoaders
from batchfit.report.result import Result
from batchfit.workloads.lightning.data import LoaderTree, resized_loaders
from batchfit.workloads.lightning.trainer_options import callbacks_of, is_a

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer


class Tuner(*classes_named("tuner", "Tuner")):  # type: ignore[misc]
    """Lightning's Tuner, with batchfit's search behind ``scale_batch_size``."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._package = package_of(trainer)
        self.result: Result | None = None

    def scale_batch_size(
        self,
        model: LightningModule,
        train_dataloaders: object = None,
        val_dataloaders: object = None,
        dataloaders: object = None,
        datamodule: LightningDataModule | None = None,
        method: Literal["fit", "validate", "test", "predict"] = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
        target_batch_size: int | None = None,
        memory_limit: int | str | None = None,
        include_frozen: bool = True,
        allow_writes: list[str] | None = None,
        objective: str = "largest",
    ) -> int | None:
        """Find the per-device batch size, set it, and return it. The options are those of ``BatchSizeFinder``."""
        trainer: Trainer = self._trainer
        tuner_arguments_check(self._tuning())(train_dataloaders, val_dataloaders, dataloaders, method)
        if callbacks_of(trainer, "BatchSizeFinder"):
            raise InputError(
                "Trainer is already configured with a `BatchSizeFinder` callback. Remove it to use the Tuner."
            )
        shared = (mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        options = TunerOptions(*shared, target_batch_size, memory_limit, include_frozen, allow_writes, objective)
        if skips_search(trainer):
            return None
        if not lightning_instance(uncompiled(model), "LightningModule"):
            raise InputError(f"model must be a LightningModule, not a {type(model).__name__}.")

        given = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "dataloaders": dataloaders}
        passed = {name: value for name, value in given.items() if value is not None}
        for name in list(passed):
            if lightning_instance(passed[name], "LightningDataModule"):
                datamodule = cast("LightningDataModule", passed.pop(name))
        if passed and datamodule is not None:
            misconfigured = importlib.import_module(f"{self._package}.utilities.exceptions").MisconfigurationException
            raise misconfigured(f"You cannot pass both `{next(iter(passed))}` and a datamodule.")
        options.check(trainer, model, datamodule, passed, method)

        if (launcher := trainer.strategy.launcher) and is_a(launcher, SCRIPT_LAUNCHER):
            # Start or join the other ranks as ``fit`` would; they run this script too, and arrive here.
            launcher.launch(trainer.strategy.setup_environment, trainer=trainer)
        self.result = options.search(trainer, model, datamodule, passed, method, running=False)
        if passed:
            connector = data_connector(trainer)
            earlier = getattr(connector.attach_dataloaders, "sizes", [])
            sizes = [*((value, self.result.batch_size) for value in passed.values()), *earlier]
            connector.attach_dataloaders = _Resizing(connector, self._package, sizes)
        module = cast("LightningModule", uncompiled(model))
        TunedLoaders(trainer, module, datamodule, passed, method, self.result.batch_size).show()
        return self.result.batch_size

    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own, from the Trainer's package."""
        return self._tuning().Tuner(self._trainer).lr_find(*args, **kwargs)

    def _tuning(self) -> ModuleType:
        return importlib.import_module(f"{self._package}.tuner.tuning")


@dataclass
class _Resizing:
    """When the tuned loaders are passed to this Trainer again, it uses rebuilt ones. The originals stay as they are."""

    connector: Any
    package: str
    sizes: list[tuple[object, int]]

    def __call__(self, model: object, **given: object) -> None:
        rebuilt = {name: self._rebuilt(value) for name, value in given.items()}
        type(self.connector).attach_dataloaders(self.connector, model, **rebuilt)

    def _rebuilt(self, value: object) -> object:
        if value is None:
            return None
        # The same loaders may come back in a new list or dict.
        loaders = LoaderTree.of(value, self.package, training=False).loaders
        for tuned, size in self.sizes:
            known = LoaderTree.of(tuned, self.package, training=False).loaders
            if loaders and all(any(loader is other for other in known) for loader in loaders):
                return resized_loaders(value, self.package, size)
        return value

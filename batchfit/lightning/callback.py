"""``BatchSizeFinder``."""

from __future__ import annotations

import inspect
import warnings
from typing import TYPE_CHECKING

from batchfit._compat.lightning import data_source, has_built_loaders, rebuild_loaders
from batchfit.core.schema import PLAN
from batchfit.lightning.options import TunerOptions, package_of, skips_search
from batchfit.lightning.packages import classes_named
from batchfit.report.result import Result
from batchfit.workloads.lightning.data import resized_loaders
from batchfit.workloads.lightning.trainer_options import check_strategy

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_START_HOOKS = {
    "fit": "on_fit_start",
    "validate": "on_validation_start",
    "test": "on_test_start",
    "predict": "on_predict_start",
}


class BatchSizeFinder(*classes_named("callbacks", "BatchSizeFinder")):  # type: ignore[misc]
    """Finds the batch size before a run starts, and runs with it. Works with either Lightning package.

    Args:
        mode: ``"power"`` and ``"binsearch"`` as in Lightning, or ``"auto"``, which needs the fewest trials.
        steps_per_trial: Optimizer steps in each trial; at least 3 run.
        init_val: The first size to try.
        max_trials: The most sizes to try. With 0, as with 1, only ``init_val`` is.
        batch_arg_name: The attribute that holds the size, on the module, the datamodule or their ``hparams``.
        margin: The share to leave unused.
        max_val: The largest size to try.
        target_batch_size: The global batch wanted. Sets ``accumulate_grad_batches`` too.
        memory_limit: Bytes, or a size such as ``"8GiB"``.
        include_frozen: Size frozen parameters as trained if an optimizer holds them or a callback releases them.
        allow_writes: Files, folders and hosts that trials may really write to. All other writes are held back.
        objective: ``"throughput"`` returns the smallest size within 3% of the most samples a second.
    """

    SUPPORTED_MODES = ("power", "binsearch", "auto")

    def __init__(
        self,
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
    ) -> None:
        shared = (mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        self._options = TunerOptions(*shared, target_batch_size, memory_limit, include_frozen, allow_writes, objective)
        # Before Lightning 2.6 it has neither margin nor max_val.
        super().__init__(*shared[: len(inspect.signature(super().__init__).parameters)])
        self.result: Result | None = None
        self._stored: dict[str, int] = {}
        self._resuming = self._searched_early = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str | None = None) -> None:
        stage = _stage(trainer)
        self._resuming = self._searched_early = False
        check_strategy(trainer)
        # A subclass that overrides the start hook decides for itself when to search.
        if getattr(type(self), _START_HOOKS[stage]) is not getattr(BatchSizeFinder, _START_HOOKS[stage]):
            return

        def search_then_set_up(trainer: Trainer) -> None:
            del trainer.strategy.setup
            self.scale_batch_size(trainer, pl_module)
            self._searched_early = True
            trainer.strategy.setup(trainer)

        # No hook falls here: after a checkpoint is restored, before the model moves and schedulers count their steps.
        trainer.strategy.setup = search_then_set_up

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        vars(trainer.strategy).pop("setup", None)

    def scale_batch_size(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Search now, and carry on at the size found. Subclasses may call this from any hook between batches."""
        if skips_search(trainer):
            self.optimal_batch_size = None
            return
        stage = _stage(trainer)
        datamodule = vars(trainer).get("datamodule")
        arguments = {"train_dataloaders": "fit", "val_dataloaders": "val"} if stage == "fit" else {"dataloaders": stage}
        sources = {argument: data_source(trainer, name) for argument, name in arguments.items()}
        passed = {
            name: source.instance for name, source in sources.items() if source.is_defined() and not source.is_module()
        }
        self._options.check(trainer, pl_module, datamodule, passed, stage)

        stored_size = self._stored.get("micro_batch_size") if self._resuming and stage == "fit" else None
        accumulation = trainer.accumulate_grad_batches
        self.result = self._options.search(trainer, pl_module, datamodule, passed, stage, True, stored_size)
        self.optimal_batch_size = self.result.batch_size
        self._resuming = False
        if stage == "fit":
            self._stored = PLAN.write(self.result.plan)
        has_begun = has_built_loaders(trainer, "fit")
        if has_begun and trainer.lr_scheduler_configs and trainer.accumulate_grad_batches != accumulation:
            warnings.warn(
                "The accumulation changed after the learning-rate schedulers counted their steps.", stacklevel=2
            )

        for argument, given in passed.items():
            sources[argument].instance = resized_loaders(given, package_of(trainer), self.result.batch_size)
        for name in arguments.values():
            rebuild_loaders(trainer, name)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._search_unless_done(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _stage(trainer) == "validate":
            self._search_unless_done(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._search_unless_done(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._search_unless_done(trainer, pl_module)

    def state_dict(self) -> dict[str, int]:
        return dict(self._stored)

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._stored = dict(state_dict)
        self._resuming = True

    def _search_unless_done(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._searched_early:
            self.scale_batch_size(trainer, pl_module)


def _stage(trainer: Trainer) -> str:
    return str(trainer.state.fn and trainer.state.fn.value)

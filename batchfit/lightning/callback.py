"""``BatchSizeFinder``."""

from __future__ import annotations

import warnings
from typing import Any

import lightning.pytorch.callbacks
import pytorch_lightning.callbacks

from batchfit.lightning.request import Request, package_of
from batchfit.result import Result, plan_to_dict
from batchfit.workloads.lightning.data import resized_nest
from batchfit.workloads.lightning.recipe import check_strategy
from batchfit.workloads.lightning.session import loop_of

_START_HOOKS = {
    "fit": "on_fit_start",
    "validate": "on_validation_start",
    "test": "on_test_start",
    "predict": "on_predict_start",
}


class BatchSizeFinder(lightning.pytorch.callbacks.BatchSizeFinder, pytorch_lightning.callbacks.BatchSizeFinder):
    """Finds the batch size before a run starts, and runs with it. Works with either Lightning package.

    Args:
        mode: ``"power"`` and ``"binsearch"`` as in Lightning, or ``"auto"``, which needs the fewest trials.
        steps_per_trial: Optimizer steps in each trial; at least 3 run.
        init_val: The first size to try.
        max_trials: The most sizes to try.
        batch_arg_name: The attribute that holds the size, on the module, the datamodule or their ``hparams``.
        margin: The share to leave unused.
        max_val: The largest size to try.
        target_batch_size: The global batch wanted. Sets ``accumulate_grad_batches`` too.
        memory_limit: Bytes, or a size such as ``"8GiB"``.
        include_frozen: Size frozen parameters as trained if an optimizer holds them or a callback releases them.
    """

    SUPPORTED_MODES = ("power", "binsearch", "auto")  # type: ignore[assignment]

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
    ) -> None:
        shared = (mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        self._request = Request(*shared, target_batch_size, memory_limit, include_frozen)
        super().__init__(*shared)
        self.result: Result | None = None
        self._stored: dict[str, Any] = {}
        self._resuming = self._searched_early = False

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        stage = _stage(trainer)
        self._resuming = self._searched_early = False
        check_strategy(trainer)
        # A subclass that overrides the start hook decides for itself when to search.
        if getattr(type(self), _START_HOOKS[stage]) is not getattr(BatchSizeFinder, _START_HOOKS[stage]):
            return

        def search_then_set_up(_: Any) -> None:
            del trainer.strategy.setup
            self.scale_batch_size(trainer, pl_module)
            self._searched_early = True
            trainer.strategy.setup(trainer)

        # No hook falls here: after a checkpoint is restored, before the model moves and schedulers count their steps.
        trainer.strategy.setup = search_then_set_up

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        vars(trainer.strategy).pop("setup", None)

    def scale_batch_size(self, trainer: Any, pl_module: Any) -> None:
        """Search now, and carry on at the size found. Subclasses may call this from any hook between batches."""
        if trainer.fast_dev_run:
            warnings.warn("Skipping batch size scaler since `fast_dev_run` is enabled.", stacklevel=2)
            self.optimal_batch_size = None
            return
        stage = _stage(trainer)
        arguments = {"train_dataloaders": "fit", "val_dataloaders": "val"} if stage == "fit" else {"dataloaders": stage}
        loops = {argument: loop_of(trainer, name) for argument, name in arguments.items()}
        sources = {argument: loop._data_source for argument, loop in loops.items()}
        passed = {
            name: source.instance for name, source in sources.items() if source.is_defined() and not source.is_module()
        }
        self._request.check(trainer, pl_module, trainer.datamodule, passed, stage)

        stored_size = self._stored.get("micro_batch_size") if self._resuming and stage == "fit" else None
        accumulation = trainer.accumulate_grad_batches
        self.result = self._request.search(trainer, pl_module, trainer.datamodule, passed, stage, True, stored_size)
        self.optimal_batch_size, self._resuming = self.result.batch_size, False
        if stage == "fit":
            self._stored = plan_to_dict(self.result.plan)
        has_begun = trainer.fit_loop._combined_loader is not None
        if has_begun and trainer.lr_scheduler_configs and trainer.accumulate_grad_batches != accumulation:
            warnings.warn(
                "The accumulation changed after the learning-rate schedulers counted their steps.", stacklevel=2
            )

        for argument, given in passed.items():
            sources[argument].instance = resized_nest(given, package_of(trainer), self.result.batch_size)
        for name, loop in zip(arguments.values(), loops.values(), strict=True):
            _reload(loop, name)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._search_unless_done(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if _stage(trainer) == "validate":
            self._search_unless_done(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._search_unless_done(trainer, pl_module)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._search_unless_done(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._stored)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored, self._resuming = dict(state_dict), True

    def _search_unless_done(self, trainer: Any, pl_module: Any) -> None:
        if not self._searched_early:
            self.scale_batch_size(trainer, pl_module)


def _stage(trainer: Any) -> str:
    return str(trainer.state.fn.value)


def _reload(loop: Any, stage: str) -> None:
    """Drop the loaders that a loop has built. One that is under way needs new ones at once."""
    if loop._combined_loader is None:
        return
    was_iterating = loop._data_fetcher is not None
    loop._combined_loader = None
    if stage != "val" and was_iterating:
        loop._data_fetcher.teardown()
        loop.setup_data()
        if stage != "fit":
            loop.reset()

"""Private parts of Lightning, the same in ``lightning`` and ``pytorch_lightning``. Imports neither."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from batchfit._compat.tensors import tree_unflatten

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.utilities import CombinedLoader

SCRIPT_LAUNCHER = "_SubprocessScriptLauncher"


def data_source(trainer: Trainer, stage: str) -> Any:
    """``stage`` is a Trainer method's name, or "val" for the evaluation inside ``fit``."""
    return _loop(trainer, stage)._data_source


def call_after_each_batch(trainer: Trainer, function: Callable[[], None]) -> None:
    """After every hook of a training batch, and before anything is done for an evaluation that follows it."""
    loop = trainer.fit_loop.epoch_loop
    end_batch = loop.on_advance_end

    def call_and_end_batch(data_fetcher: Any) -> None:
        function()
        end_batch(data_fetcher)

    loop.on_advance_end = call_and_end_batch


def has_built_loaders(trainer: Trainer, stage: str) -> bool:
    return _loop(trainer, stage)._combined_loader is not None


def rebuild_loaders(trainer: Trainer, stage: str) -> None:
    """Drop the loaders that a loop has built. One that is under way needs new ones at once."""
    loop = _loop(trainer, stage)
    was_built = has_built_loaders(trainer, stage)
    loop._combined_loader = None
    if was_built and stage != "val" and loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
        loop.setup_data()
        if stage != "fit":
            loop.reset()


def show_loaders(trainer: Trainer, combined: Mapping[str, object]) -> None:
    """What ``trainer.train_dataloader`` and its kin return, by stage, until the next run drops it."""
    for stage in ("fit", "val", "validate", "test", "predict"):
        _loop(trainer, stage)._combined_loader = combined.get(stage)


def data_connector(trainer: Trainer) -> Any:
    return trainer._data_connector


def combining_mode(combined: CombinedLoader) -> Any:
    return combined._mode


def nested_like(combined: CombinedLoader, items: Sequence[object]) -> object:
    return tree_unflatten(list(items), combined._spec)


def hidden_options(trainer: Trainer) -> dict[str, bool]:
    """Arguments of the Trainer that it has no attribute for."""
    synchronises = getattr(trainer.strategy, "_layer_sync", None) is not None
    return {"detect_anomaly": trainer._detect_anomaly, "sync_batchnorm": synchronises}


def ddp_options(strategy: Any) -> dict[str, object]:
    return strategy._ddp_kwargs | {
        "ddp_comm_state": strategy._ddp_comm_state,
        "ddp_comm_hook": strategy._ddp_comm_hook,
        "ddp_comm_wrapper": strategy._ddp_comm_wrapper,
    }


def set_launcher(trainer: Trainer, launch: Callable[..., None]) -> None:
    trainer.strategy._launcher = SimpleNamespace(launch=launch)  # type: ignore[assignment]


def restore_signal_handlers(trainer: Trainer) -> None:
    trainer._signal_connector.teardown()


def set_averaging_start(callback: Callback, epoch: int) -> None:
    callback._swa_epoch_start = epoch  # type: ignore[attr-defined]


def tuner_arguments_check(tuning: ModuleType) -> Callable[..., None]:
    return tuning._check_tuner_configuration


def _loop(trainer: Trainer, stage: str) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if stage == "val" else getattr(trainer, f"{stage}_loop")


def end_epoch_with_next_batch(frames: Iterable[FrameType]) -> Callable[[], None]:
    """Lightning validates after the batch that it counts as the last, not when a loader ends early.

    ``frames`` are those that ask for the batch. Returns what undoes it, before the next epoch.
    """
    frame = next((f for f in frames if f.f_code.co_filename.endswith("training_epoch_loop.py")), None)
    if frame is None or (fetcher := frame.f_locals.get("data_fetcher")) is None or fetcher.length is None:
        return lambda: None
    trainer = frame.f_locals["self"].trainer
    fetcher.length = fetcher.fetched + 1
    interval = trainer.val_check_batch
    trainer.val_check_batch = float("inf")
    return lambda: setattr(trainer, "val_check_batch", interval)

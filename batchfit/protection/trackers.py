"""No trial creates a run in a tracker, logs to the user's own run, or pushes to a hub."""

import sys
from collections.abc import Callable
from typing import Any

from batchfit.protection.overlay import Overlay
from batchfit.protection.patching import Handlers

Function = Callable[..., Any]

# For a whole process, and the programs that it starts. An argument outranks these, hence the handlers below.
ENVIRONMENT = {"WANDB_MODE": "disabled", "DISABLE_MLFLOW_INTEGRATION": "TRUE", "COMET_START_ONLINE": "0"}


def _muted(*_: object, **__: object) -> object:
    """Where a library has no switch. What it returns has any attribute, and works in ``with``."""
    from unittest.mock import MagicMock

    return MagicMock()


def _wandb_init(overlay: Overlay, original: Function, *arguments: object, **named: object) -> object:
    wandb = sys.modules["wandb"]
    if wandb.run is not None:
        return wandb.run  # it may be the user's own, which a second one could finish
    run = original(*arguments, **named | {"mode": "disabled"})
    overlay.at_end.callback(lambda: wandb.run is run and run.finish())
    return run


def _comet_experiment(_: Overlay, original: Function, *arguments: object, **named: object) -> object:
    return original(*arguments, **named | {"disabled": True})


def _comet_start(*_: object, **__: object) -> object:
    comet = sys.modules["comet_ml"]
    return comet.get_running_experiment() or comet.Experiment(api_key="none", disabled=True)


_MLFLOW = (
    "(start|end|get|active|create|update|delete)_run|(set|get|create)_experiment.*|log_.*|set_tags?|set_terminated"
)
_HUB = "(create|delete)_(repo|commit|branch|tag|file|folder)|upload_.*|preupload_lfs_files|update_repo_.*"
HANDLERS: Handlers = {
    "wandb": {"init": _wandb_init, "log|finish|save|watch|log_artifact": _muted},
    "wandb.sdk.wandb_run": {"Run:log|finish|save|watch|log_artifact|log_model|alert": _muted},
    "comet_ml": {
        **{f"{kind}Experiment:__init__": _comet_experiment for kind in ("", "Existing", "Offline", "ExistingOffline")},
        "start": _comet_start,
    },
    "comet_ml.experiment": {"CometExperiment:log_.*|end": _muted},
    "mlflow": {f"{_MLFLOW}|autolog": _muted, f"MlflowClient:{_MLFLOW}": _muted},
    "mlflow.models.model": {"Model:log": _muted},
    # A new writer's files go to the scratch folder. One that the user has already opened must get no events.
    "torch.utils.tensorboard.writer": {"FileWriter:add_event": _muted},
    "tensorboardX.writer": {"FileWriter:add_event": _muted},
    "huggingface_hub.hf_api": {_HUB: _muted, f"HfApi:{_HUB}": _muted},
}

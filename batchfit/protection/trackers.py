"""No trial creates a run in a tracker, or logs to the user's own. What these miss meets ``web``."""

import os
import sys
from collections.abc import Callable
from typing import Any

from batchfit.protection import wandb_calls
from batchfit.protection.patching import Handler, Handlers
from batchfit.protection.stand_in import hold_back, muted
from batchfit.protection.stores import PUBLIC, reads_only
from batchfit.protection.view import View

Function = Callable[..., Any]

# For a whole process, and the programs that it starts. An argument outranks these, hence the handlers below.
ENVIRONMENT = {"WANDB_MODE": "disabled", "DISABLE_MLFLOW_INTEGRATION": "TRUE", "COMET_START_ONLINE": "0"}


def _switched_off(library: str, **switches: object) -> Handler:
    def handler(view: View, original: Function, *arguments: object, **named: object) -> object:
        view.note(f"{library}: a new run")
        return original(*arguments, **named | switches)

    return handler


def _comet_start(*_: object, **__: object) -> object:
    comet = sys.modules["comet_ml"]
    return comet.get_running_experiment() or comet.Experiment(api_key="none", disabled=True)


def _clearml_task(view: View, *_: object, **__: object) -> object:
    """Its offline mode would stop downloads too. Programs go on with the settings that ``connect`` returns."""
    task = hold_back(view, "ClearML: a task")
    task.connect.side_effect = lambda mutable, *_, **__: mutable
    task.connect_configuration.side_effect = lambda configuration, *_, **__: configuration
    return task


def _trackio_init(view: View, _: Function, *__: object, **named: Any) -> object:
    run = hold_back(view, "trackio: a new run")
    run.config = vars(sys.modules["trackio"])["config"] = dict(named.get("config") or {})
    return run


def _dvclive(view: View, _: Function, dir: str = "dvclive", *__: object, **___: object) -> object:
    """Programs count their steps with it, and save in its folder."""
    live = hold_back(view, "DVCLive: a new run")
    live.step = 0
    live.summary = {}
    live.dir = dir
    live.plots_dir = os.path.join(dir, "plots")
    live.artifacts_dir = os.path.join(dir, "artifacts")
    live.next_step.side_effect = lambda: setattr(live, "step", live.step + 1)
    return live


_MLFLOW_RUNS = "(start|end|active|last_active)_run|(set|create)_experiment.*|log_.*|set_tags?|register_model|autolog"
_NEPTUNE_OBJECTS = ("Run", "Model", "ModelVersion")
HANDLERS: Handlers = {
    **wandb_calls.HANDLERS,
    "comet_ml": {
        **{
            f"{kind}Experiment:__init__": _switched_off("Comet", disabled=True)
            for kind in ("", "Existing", "Offline", "ExistingOffline")
        },
        "start": _comet_start,
    },
    "comet_ml.experiment": {"CometExperiment:log_.*|end": muted("Comet")},
    "mlflow": {_MLFLOW_RUNS: muted("MLflow"), f"MlflowClient:{PUBLIC}": reads_only("MLflow")},
    "mlflow.models.model": {"Model:log": muted("MLflow")},
    "clearml": {
        "Task:init|create|clone|current_task": _clearml_task,
        "Logger:current_logger": muted("ClearML"),
        "Dataset:create|delete": muted("ClearML"),
        "OutputModel": muted("ClearML"),
    },
    "neptune": {f"{kind}:__init__": _switched_off("Neptune", mode="debug") for kind in _NEPTUNE_OBJECTS},
    "neptune_scale": {"Run:__init__": _switched_off("Neptune", mode="disabled")},
    "swanlab": {"init": _switched_off("SwanLab", mode="disabled")},
    "trackio": {"init": _trackio_init, "log.*|finish|save|alert|delete_project|sync": muted("trackio")},
    "aim": {"Run": muted("Aim")},
    "dvclive": {"Live": _dvclive},
    # A new writer's files go to the scratch folder. One that the user has already opened must get no events.
    "torch.utils.tensorboard.writer": {"FileWriter:add_event": lambda *_, **__: None},
    "tensorboardX.writer": {"FileWriter:add_event": lambda *_, **__: None},
}

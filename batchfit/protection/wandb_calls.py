"""W&B in a trial: a disabled run that still reads what the real one would, and an API that only reads."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from batchfit._compat.clients import lock_as_sweep
from batchfit.protection.patching import Handlers
from batchfit.protection.stand_in import hold_back, muted
from batchfit.protection.view import View
from batchfit.protection.web import is_graphql_read

Function = Callable[..., Any]
_READING_REQUESTS = ("read_", "download_", "features_", "auth_")


def _init(view: View, original: Function, *arguments: object, **named: Any) -> object:
    wandb = sys.modules["wandb"]
    if wandb.run is not None:
        return wandb.run  # it may be the user's own, which a second one could finish
    view.note("W&B: a new run")
    run = original(*arguments, **named | {"mode": "disabled"})
    view.at_end.callback(lambda: wandb.run is run and run.finish())
    # A disabled run would let the program's defaults overwrite the sweep's values.
    if sweep_values := _sweep_values():
        lock_as_sweep(run.config, sweep_values)
    # Its own methods return None. Without a project, it has a made-up one.
    home = {key: given for key in ("entity", "project") if (given := named.get(key))}
    run.use_artifact = vars(wandb)["use_artifact"] = partial(_fetch_artifact, home)
    run.use_model = vars(wandb)["use_model"] = partial(_fetch_model, home)
    return run


def _sweep_values() -> dict[str, object]:
    """As an agent hands them over."""
    import yaml

    if not (path := os.environ.get("WANDB_SWEEP_PARAM_PATH")):
        return {}
    with open(path, "rb") as file:
        return {key: entry["value"] for key, entry in yaml.safe_load(file).items() if key != "wandb_version"}


def _fetch_artifact(
    home: dict[str, str], artifact_or_name: object, type: str | None = None, *_: object, **__: object
) -> Any:
    """Without telling the server that a run has used it."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    return sys.modules["wandb"].Api(overrides=home).artifact(artifact_or_name, type)


def _fetch_model(home: dict[str, str], name: str) -> object:
    path = _fetch_artifact(home, name).download()
    names = os.listdir(path)
    return os.path.join(path, names[0]) if len(names) == 1 else path


def _use_in_users_run(_: View, __: Function, run: Any, *arguments: Any, **named: Any) -> object:
    return _fetch_artifact({"entity": run.entity, "project": run.project}, *arguments, **named)


def _send_api_request(
    view: View, original: Function, connection: object, request: Any, *rest: Any, **named: Any
) -> object:
    """In newer versions a process of W&B's own makes these requests, out of ``web``'s sight."""
    kind = request.WhichOneof("request") or ""
    if kind.startswith(_READING_REQUESTS) or (
        kind == "graphql_request" and is_graphql_read(request.graphql_request.query)
    ):
        return original(connection, request, *rest, **named)
    answer = hold_back(view, f"W&B: {kind.replace('_', ' ')}")
    answer.graphql_response.data_json = "{}"
    return answer


_CHANGES = "save|delete|update.*|link|unlink|upload_file"
HANDLERS: Handlers = {
    "wandb": {
        "init": _init,
        "log|finish|save|watch|log_artifact": muted("W&B"),
        f"Artifact:{_CHANGES}": muted("W&B"),
    },
    "wandb.sdk.wandb_run": {
        "Run:log|finish|save|watch|alert|(log|link|upsert|finish)_(artifact|model|code)": muted("W&B"),
        "Run:use_artifact": _use_in_users_run,
    },
    "wandb.apis.public": {f"Run:{_CHANGES}|log_artifact": muted("W&B")},
    "wandb.sdk.lib.service.service_connection": {"ServiceConnection:api_request|api_publish": _send_api_request},
}

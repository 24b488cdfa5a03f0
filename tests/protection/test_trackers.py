"""No trial makes a run, logs to the user's, or pushes. A local server stands in for every service."""

import base64
import importlib.util
import json
import os

import pytest

from batchfit.protection.guard import guarded
from tests.support.files import contents
from tests.support.small import in_workers, loss, run_script


def to_mlflow(address):
    import mlflow

    mlflow.set_tracking_uri(address)
    mlflow.set_experiment("mine")
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", 1.0)
        mlflow.MlflowClient(address).log_param(run.info.run_id, "width", 4)
    mlflow.MlflowClient(address, address).set_registered_model_alias("model", "champion", "7")


def to_comet(address):
    os.environ["COMET_URL_OVERRIDE"] = f"{address}/clientlib/"
    import comet_ml

    comet_ml.Experiment(api_key="none").log_metric("loss", 1.0)
    comet_ml.start(api_key="none", online=True).log_metric("loss", 1.0)


def to_the_hub(address):
    from huggingface_hub import HfApi

    api = HfApi(address, token="none")
    api.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=api.create_repo("me/model").repo_id)
    api.super_squash_history("me/model")
    api.move_repo("me/model", "me/old")


def to_tensorboard(_):
    from tensorboardX import SummaryWriter

    with SummaryWriter("runs") as writer:
        writer.add_scalar("loss", 1.0)


def to_clearml(address):
    os.environ.update(CLEARML_API_HOST=address, CLEARML_WEB_HOST=address, CLEARML_FILES_HOST=address)
    from clearml import Logger, Task

    task = Task.init("mine", "run")
    assert task.connect({"width": 4}) == {"width": 4}
    Logger.current_logger().report_scalar("loss", "train", 1.0, 0)
    task.upload_artifact("last", "last.pt")


def to_neptune(address):
    import neptune

    with neptune.init_run(project="me/mine", api_token=neptune_token(address), mode="async") as run:
        run["loss"].append(1.0)


def to_neptune_scale(address):
    import neptune_scale

    with neptune_scale.Run(project="me/mine", api_token=neptune_token(address), run_id="a", mode="async") as run:
        run.log_metrics({"loss": 1.0}, step=1)


def neptune_token(address):
    return base64.b64encode(json.dumps({"api_address": address, "api_url": address, "api_key": "a"}).encode()).decode()


def to_swanlab(address):
    os.environ.update(SWANLAB_API_HOST=address, SWANLAB_WEB_HOST=address)
    import swanlab

    swanlab.init(project="mine", config={"width": 4}, mode="cloud")
    swanlab.log({"loss": swanlab.config["width"]})
    swanlab.finish()


def to_trackio(address):
    import trackio

    trackio.init("mine", config={"width": 4}, server_url=address)
    trackio.log({"loss": trackio.config["width"]})
    trackio.finish()


def to_aim(address):
    from aim import Run

    Run(repo=address.replace("http", "aim")).track(1.0, "loss")


def to_dvclive(address):
    os.environ.update(DVC_STUDIO_URL=address, DVC_STUDIO_TOKEN="a")
    from dvclive import Live

    with Live() as live:
        live.log_metric("loss", 1.0)
        live.next_step()
        assert live.step == 1


REPORTERS = {"mlflow": to_mlflow, "comet_ml": to_comet, "huggingface_hub": to_the_hub, "tensorboardX": to_tensorboard}
REPORTERS |= {"clearml": to_clearml, "neptune": to_neptune, "neptune_scale": to_neptune_scale, "swanlab": to_swanlab}
REPORTERS |= {"trackio": to_trackio, "aim": to_aim, "dvclive": to_dvclive}


@pytest.mark.parametrize("isolation", ["process", "none"])
@pytest.mark.parametrize("package", REPORTERS)
@pytest.mark.usefixtures("short_trials_only")
def test_a_step_that_reports_reaches_no_server_and_no_folder(in_tmp_path, server, package, isolation, monkeypatch):
    address, requests = server.address, server.requests
    monkeypatch.setenv("COMET_URL_OVERRIDE", f"{address}/clientlib/")
    monkeypatch.setenv("COMET_DISABLE_AUTO_LOGGING", "1")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    if not importlib.util.find_spec(package):  # some write files or call home as they are imported
        pytest.skip(f"{package} is not installed")
    report = REPORTERS[package]
    result = in_workers(step=lambda *both: report(address) or loss(*both), isolation=isolation, target_batch_size=4)
    assert (result.batch_size, requests, contents(in_tmp_path)) == (4, [], {})


WANDB = """
    import os, wandb
    from tests.support.small import in_workers, loss

    def starting(model, batch):
        assert wandb.init(mode="offline").disabled
        wandb.log({"loss": 1})
        return loss(model, batch)

    for isolation in ("process", "none"):
        in_workers(step=starting, isolation=isolation, target_batch_size=4)
    assert wandb.run is None and os.listdir() == ["script.py"], os.listdir()

    # A disabled run has methods of its own. Without them, it logs as a real run does.
    run, logged = wandb.init(), []
    run.__class__ = wandb.Run
    vars(run).pop("log", None)
    run._is_finished, run._log = False, lambda data, **_: logged.extend(data)
    run.log({"mine": 1})
    for isolation in ("process", "none"):
        in_workers(step=lambda *both: (run.log({"loss": 1}), loss(*both))[1], isolation=isolation, target_batch_size=4)
    run.log({"later": 1})
    print(logged)
"""


def test_wandb_makes_no_run_and_the_users_run_gets_nothing(tmp_path):
    pytest.importorskip("wandb")
    assert run_script(tmp_path, WANDB, WANDB_MODE="disabled").strip() == "['mine', 'later']"


def test_mlflow_and_the_hub_still_read(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow, hub = pytest.importorskip("mlflow"), pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
    server.answer = lambda *_: {"id": "me/model", "model_version": {"name": "model", "version": "7"}}
    with guarded([]) as view:
        client = mlflow.MlflowClient(server.address, server.address)
        assert client.get_model_version_by_alias("model", "champion").version == "7"
        assert hub.HfApi(server.address, token=False).model_info("me/model").id == "me/model"
        hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="me/model", token="none")
        assert view.held_back() == ["Hugging Face Hub: upload_file"]
    assert {request.split()[0] for request in server.requests} == {"GET"}


UNDER_A_SWEEP = """
    import wandb
    from batchfit.runners.isolated_call import run_guarded

    def trial():
        run = wandb.init(project="mine", entity="me", config={"width": 1})
        run.config.update({"width": 2, "depth": 3}, allow_val_change=True)  # as Lightning does
        run.config.update({"width": 2})
        artifact = run.use_artifact("weights:latest")
        seen = dict(wandb.config), artifact.name, artifact.metadata
        artifact.aliases.append("champion")
        artifact.save()
        wandb.Api().create_project("new", "me")
        return seen

    print(run_guarded(trial, []))
"""


def as_wandb(path, body):
    project = {"id": "p", "internalId": "p", "name": "mine", "entity": {"name": "me"}, "entityName": "me"}
    collection = {"__typename": "ArtifactSequence", "name": "weights", "project": project}
    artifact = {"__typename": "Artifact", "id": "a", "artifactSequence": collection, "versionIndex": 0, "tags": []}
    artifact |= {"artifactType": {"name": "model"}, "description": "", "metadata": '{"epoch": 7}', "aliases": []}
    artifact |= {"ttlDurationSeconds": -1, "ttlIsInherited": False, "historyStep": None, "state": "COMMITTED"}
    artifact |= {"size": 0, "digest": "d", "commitHash": "c", "fileCount": 0, "createdAt": "", "updatedAt": ""}
    membership = {"__typename": "ArtifactCollectionMembership", "id": "m", "versionIndex": 0, "aliases": []}
    membership |= {"artifactCollection": collection, "artifact": artifact, "createdAt": ""}
    viewer = {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}
    found = {"artifact": artifact, "artifactCollectionMembership": membership}
    return {"data": {"viewer": viewer, "serverInfo": {"features": []}, "project": found}}


def test_wandb_gives_a_sweeps_values_and_artifacts_and_changes_nothing(tmp_path, server):
    pytest.importorskip("wandb")
    server.answer = as_wandb
    (tmp_path / "values.yaml").write_text("wandb_version: 1\nwidth: {value: 512}")
    variables = {"WANDB_BASE_URL": server.address, "WANDB_API_KEY": "a" * 40, "WANDB_ERROR_REPORTING": "false"}
    variables |= {"WANDB_SWEEP_ID": "s", "WANDB_SWEEP_PARAM_PATH": "values.yaml", "WANDB_MODE": "online"}
    said = run_script(tmp_path, UNDER_A_SWEEP, **variables)
    assert said.strip() == "({'width': 512, 'depth': 3}, 'weights:latest', {'epoch': 7})"
    assert server.bodies and not any(b"mutation" in body for body in server.bodies)


def test_a_model_loads_by_its_name_on_the_hub(tmp_path):
    transformers = pytest.importorskip("transformers")
    commit = "a" * 40
    cached = tmp_path / "models--me--model"
    config = transformers.BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=4)
    transformers.BertModel(config).save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with guarded([]) as view:
        model = transformers.AutoModel.from_pretrained("me/model", cache_dir=tmp_path)
        assert (model.config.hidden_size, view.held_back()) == (12, [])

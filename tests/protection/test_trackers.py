"""No trial makes a run, logs to the user's, or pushes. A local server stands in for every service."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.files import contents
from tests.support.small import in_workers, loss, run_script


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.path)
            self.send_error(400)

        do_GET = do_POST = do_PUT = answer

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


def to_mlflow(address):
    import mlflow

    mlflow.set_tracking_uri(address)
    mlflow.set_experiment("mine")
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", 1.0)
        mlflow.MlflowClient(address).log_param(run.info.run_id, "width", 4)


def to_comet(address):
    os.environ["COMET_URL_OVERRIDE"] = f"{address}/clientlib/"
    import comet_ml

    comet_ml.Experiment(api_key="none").log_metric("loss", 1.0)
    comet_ml.start(api_key="none", online=True).log_metric("loss", 1.0)


def to_the_hub(address):
    from huggingface_hub import HfApi

    api = HfApi(address, token="none")
    api.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=api.create_repo("me/model").repo_id)


def to_tensorboard(_):
    from tensorboardX import SummaryWriter

    with SummaryWriter("runs") as writer:
        writer.add_scalar("loss", 1.0)


REPORTERS = {"mlflow": to_mlflow, "comet_ml": to_comet, "huggingface_hub": to_the_hub, "tensorboardX": to_tensorboard}


@pytest.mark.parametrize("isolation", ["process", "none"])
@pytest.mark.parametrize("package", REPORTERS)
def test_a_step_that_reports_reaches_no_server_and_no_folder(in_tmp_path, server, package, isolation, monkeypatch):
    address, requests = server
    monkeypatch.setenv("COMET_URL_OVERRIDE", f"{address}/clientlib/")
    monkeypatch.setenv("COMET_DISABLE_AUTO_LOGGING", "1")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip(package)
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

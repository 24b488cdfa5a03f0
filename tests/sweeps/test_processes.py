"""Pre-flight checks and isolated runs, in real processes."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import batchfit
from batchfit.cli import main

FACTORY = """
import torch

def build(config):
    if config["width"] == 3:
        raise SystemExit("odd width")
    assert not hasattr(torch, "left_by_another_configuration")
    torch.left_by_another_configuration = True
    width = config["width"]
    model = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.GELU(), torch.nn.Linear(width, 1))
    return model, torch.utils.data.TensorDataset(torch.ones(999, 256, 1), torch.ones(999, 256, 1))
"""


def check_from_the_command_line():
    Path("job.py").write_text(FACTORY)
    Path("sweep.yaml").write_text("parameters:\n  width: {values: [3, 8, 8192]}\n  batch_size: {value: 256}\n")
    status = main(["preflight", "sweep.yaml", "--factory", "job.py:build", "--json", "r.json", "--html", "r.html"])
    return status, json.loads(Path("r.json").read_text()), Path("r.html").read_text()


def test_the_command_checks_each_configuration_on_its_own(gpu):
    status, report, page = gpu.run(2048, check_from_the_command_line)
    assert (status, report["schema"], report["verdict"]) == (1, 1, "needs_plan")
    assert [entry["verdict"] for entry in report["configs"]] == ["invalid", "fits", "needs_plan"]
    assert report["configs"][2]["plan"]["effective_batch_size"] == 256
    assert report["configs"][2]["plan"]["micro_batch_size"] <= report["safe_micro_batch_size"] < 128
    assert "<svg" in page


def attention_job(config):
    model = nn.TransformerEncoderLayer(config["width"], 8, 64, batch_first=True)
    data = [torch.ones(256, config["width"])] * 999
    return {"model": model, "data": data, "step": lambda model, x: model(x).sum(), "loop": "lean"}


def safe_size_for_attention():
    space = {"width": {"distribution": "q_uniform", "q": 16, "min": 16, "max": 128}, "batch_size": {"value": 512}}
    return batchfit.preflight(space, attention_job, max_configs=3, progress=False).safe_micro_batch_size


def train_attention(width, size):
    job = attention_job({"width": width})
    model = job["model"].cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for index in range(6):
        job["step"](model, torch.stack(job["data"][:size]).cuda()).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


def test_the_safe_size_survives_a_narrower_model_whose_attention_takes_another_kernel(emulated_gpu):
    safe = emulated_gpu.run(1024, safe_size_for_attention)
    assert emulated_gpu.survives(1024, train_attention, 112, safe)
    assert not emulated_gpu.survives(1024, train_attention, 112, int(1.25 * safe))
    assert emulated_gpu.survives(1024, train_attention, 128, 2 * safe)


CRASHING = """
import os, torch

def build(config):
    def step(model, batch):
        if config["fault"] == "worker":
            os._exit(3)
        if config["fault"] == "cuda":
            raise RuntimeError("CUDA error: unknown error")
        return model(batch).sum()

    if config["fault"] == "factory":
        os._exit(3)
    isolation = "process" if config["fault"] == "worker" else "none"
    return dict(model=torch.nn.Linear(4, 2), data=[torch.ones(4)] * 9, step=step, isolation=isolation)
"""


def test_crashes_fail_the_command_though_all_else_fits(in_tmp_path, capsys):
    Path("job.py").write_text(CRASHING)
    Path("sweep.yaml").write_text("parameters: {fault: {values: [nothing, worker, cuda, factory]}, bs: {value: 1}}")
    assert main(["preflight", "sweep.yaml", "--factory", "job.py:build", "--device", "cpu", "--json", "r.json"]) == 1
    report = batchfit.Preflight.from_json(Path("r.json").read_text())
    assert [checked.verdict for checked in report.configs] == ["fits", "failed", "failed", "failed"]
    assert (report.verdict, report.safe_micro_batch_size) == ("failed", 1)
    printed = capsys.readouterr().out
    assert all(f"does not cover fault={fault}," in printed for fault in ("worker", "cuda", "factory"))


def test_bad_input_exits_with_2_and_spares_the_sweep_file(in_tmp_path, capsys):
    Path("sweep.yaml").write_text("parameters: {batch_size: {min: 9, max: 1}}")
    assert main(["preflight", "sweep.yaml", "--factory", "job.py:build", "--json", "r.json"]) == 2
    assert main(["preflight", "sweep.yaml", "--factory", "job.py:build", "--json", "./sweep.yaml"]) == 2
    assert "above max" in (said := capsys.readouterr().err)
    assert "would overwrite" in said
    assert os.listdir() == ["sweep.yaml"]


def test_checks_run_on_a_local_ray_cluster():
    ray = pytest.importorskip("ray")

    def build(config):
        import torch

        return {"model": torch.nn.Linear(4, 2), "data": [torch.ones(4)] * 9, "isolation": "none"}

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    try:
        report = batchfit.preflight({"batch_size": {"value": 4}}, build, device="cpu", ray=True, progress=False)
    finally:
        ray.shutdown()
    assert (report.verdict, report.safe_micro_batch_size) == ("fits", 4)


def test_run_isolated_returns_the_value_and_passes_output_on(capfd):
    pid, total = batchfit.run_isolated(lambda a, b: (print("from the run") or os.getpid(), a + b), 1, b=2)
    assert pid != os.getpid()
    assert total == 3
    assert "from the run" in capfd.readouterr().out


def test_run_isolated_raises_the_runs_own_error_with_its_traceback():
    class Diverged(Exception):
        pass

    def training_run():
        raise Diverged("loss is nan")

    with pytest.raises(Diverged, match="nan") as caught:
        batchfit.run_isolated(training_run)
    assert "in training_run" in str(caught.value.__cause__)


def test_run_isolated_names_a_kill_and_what_cannot_be_sent():
    with pytest.raises(batchfit.WorkloadError, match="SIGKILL"):
        batchfit.run_isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(batchfit.BatchFitError, match=r"args\[0\] cannot be sent"):
        batchfit.run_isolated(print, threading.Lock())

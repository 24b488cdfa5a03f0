"""``batchfit estimate`` and ``batchfit preflight --gpu``."""

import json

import pytest

import batchfit
from batchfit.cli import main
from batchfit.core.errors import InputError

PROJECT = """
import torch
from torch import nn

def build(config={"width": 24_000}):
    width = config["width"]
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width)).cuda()
    data = torch.utils.data.TensorDataset(torch.ones(1, 1024, 4).expand(1000, 1024, 4))
    return {"model": model, "data": data, "step": lambda model, batch: model(batch[0]).mean()}

def vast():
    return build({"width": 400_000})
"""


@pytest.fixture
def project(in_tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(in_tmp_path)
    (in_tmp_path / "rented.py").write_text(PROJECT)
    return in_tmp_path


def test_several_gpus_get_a_row_each(project, capsys):
    gpus = ["--gpu", "8GiB", "--gpu", "NVIDIA A100-SXM4-80GB,rtx3090"]
    assert main(["estimate", "rented.py:build", *gpus, "--json", "all.json", "--quiet"]) == 1
    small, a100, rtx = json.loads((project / "all.json").read_text())
    assert small["batch_size"] is None
    assert a100["batch_size"] > 3 * rtx["batch_size"] > 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[1] == "8GiB does not fit"
    assert rows[2].startswith(f"A100-80GB {a100['batch_size']} ")
    assert rows[3].startswith(f"RTX 3090 {rtx['batch_size']} ")
    assert any("NOT validated" in row for row in rows)


def test_a_factory_makes_no_weights(project, capsys):
    flags = ["--gpu", "H200", "--world-size", "64", "--sharding", "fsdp", "--quiet"]
    assert main(["estimate", "rented.py:vast", *flags]) == 1  # no card holds its one vast layer
    assert main(["estimate", "rented.py:vast", "--gpu", "8TiB", "--max-size", "2", "--quiet"]) == 0
    assert "weights 596.06 GiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "A100"], "'A100-40GB', 'A100-80GB'"),
        (["--gpu", "T4,L4", "--html", "page.html"], "one --gpu"),
        (["--gpu", "T4", "--margin", "3"], "margin"),
    ],
)
def test_bad_flags_are_refused_before_the_factory_runs(flags, message, capsys):
    assert main(["estimate", "absent.py:build", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_is_checked_for_a_gpu_that_is_not_there(project, capsys):
    space = {"parameters": {"width": {"values": [1000, 24_000, 400_000]}, "batch_size": {"value": 128}}}
    (project / "sweep.json").write_text(json.dumps(space))
    flags = ["--factory", "rented.py:build", "--gpu", "L4", "--json", "report.json", "--quiet"]
    assert main(["preflight", "sweep.json", *flags]) == 1
    report = batchfit.Preflight.from_json((project / "report.json").read_text())
    verdicts = {checked.config["width"]: checked.verdict for checked in report.configs}
    assert verdicts == {1000: "fits", 24_000: "needs_plan", 400_000: "does_not_fit"}
    assert report.estimated_for == "L4"
    assert "peak was estimated" in report.to_html()
    assert "estimates for L4, and no GPU ran them" in capsys.readouterr().out


def test_a_sweep_takes_a_device_or_a_gpu():
    with pytest.raises(InputError, match="either device"):
        batchfit.preflight({"parameters": {"batch_size": {"value": 1}}}, print, gpu="T4", device="cpu")

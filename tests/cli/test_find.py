import subprocess
import sys

import pytest

from batchfit import Result
from batchfit.cli import main

FACTORY = """
import torch

class Net(torch.nn.Linear):
    pass

def pair():
    return Net(4, 2), [torch.ones(4)] * 64

def arguments():
    return {"model": Net(4, 2), "data": [torch.ones(4)] * 64, "isolation": "none", "max_size": 3}

def huge():
    return {**arguments(), "step": lambda model, batch: torch.empty(1 << 40)}

def misspelt():
    return {**arguments(), "margn": 0.1}

def wrong():
    return Net(4, 2)

def broken():
    raise KeyError("no such dataset")
"""


@pytest.fixture
def project(in_tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (in_tmp_path / "my-job.py").write_text(FACTORY)
    return in_tmp_path


def test_find_prints_a_report_and_writes_json(project, capsys):
    assert main(["find", "my-job.py:pair", "--device", "cpu", "--target-batch-size", "8", "--json", "out.json"]) == 0
    assert "Batch size 8 per device on cpu, validated in a fresh process" in capsys.readouterr().out
    assert Result.from_json((project / "out.json").read_text()).batch_size == 8


def test_flags_win_over_the_factorys_arguments(project, capsys):
    assert main(["find", "my-job.py:arguments", "--device", "cpu", "--max-size", "5"]) == 0
    assert "Batch size 5 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["my-job.py:huge"], 1, "does not fit"),
        (["my-job.py"], 2, "module:function"),
        (["nope.py:f"], 2, "no file nope.py"),
        (["nope.sub:f"], 2, "no module nope.sub"),
        (["my-job.py:nope"], 2, "has no 'nope'"),
        (["my-job.py:wrong"], 2, "must return (model, data)"),
        (["my-job.py:misspelt"], 2, "Did you mean 'margin'"),
        (["my-job.py:broken"], 2, "no such dataset"),
        (["my-job.py:pair", "--memory-limit", "8 gigs"], 2, "memory_limit"),
        (["my-job.py:pair", "--json", "nowhere/out.json"], 2, "nowhere does not exist"),
    ],
)
def test_exit_status_and_cause(project, capsys, arguments, status, said):
    assert main(["find", *arguments, "--device", "cpu"]) == status
    assert said in capsys.readouterr().err


def demo():
    return subprocess.check_output([sys.executable, "-m", "batchfit", "demo"], text=True)


def test_the_demo_finds_its_long_sample(gpu):
    report = gpu.run(4096, demo)
    assert "on cuda:0, validated in a fresh process" in report
    assert "sample 4900" in report

import contextlib
import gc
import os

import psutil
import pytest
import torch

from batchfit.runners.process.template import shared_template
from tests.support.gpu import Gpu, why_no_gpu
from tests.support.programs import Script

os.environ.update(WANDB_MODE="disabled", RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1")
# Tests run side by side, and so do their workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail, rather than skip, where CUDA tests cannot run")
    parser.addoption("--slice-gpu", action="store_true", help="on a large real GPU, run CUDA tests side by side")
    parser.addoption("--slow", action="store_true", help="also run the slow cases of tests that have a quicker one")


def pytest_runtest_setup(item):
    for mark in () if item.config.getoption("--slow") else item.iter_markers("slow"):
        if not any(part in item.name.partition("[")[2] for part in mark.kwargs.get("unless", ())):
            pytest.skip("pass --slow")


@pytest.fixture(scope="session")
def gpu(request):
    """A real GPU if there is one, else the emulated one."""
    if reason := why_no_gpu():
        (pytest.fail if request.config.getoption("--require-cuda") else pytest.skip)(reason)
    with Gpu(request.config.getoption("--slice-gpu")) as device:
        yield device


@pytest.fixture
def emulated_gpu(gpu):
    return gpu if gpu.is_emulated else pytest.skip("the size at which this happens was found on the emulated GPU")


@pytest.fixture(scope="session", autouse=True)
def one_template_for_all_searches():
    """As in a sweep. Tests that run a script still start their own."""
    with shared_template() as template, open(os.devnull, "r+") as nowhere:
        # Its imports start short-lived processes, which the check for leftover workers would blame on a test.
        if template and (fork := template.fork([nowhere.fileno()] * 3, [])):
            fork.wait()
        yield


def batchfit_processes():
    found = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "batchfit.runners.process" in " ".join(child.cmdline()):
                found.add(child)
    return found


@pytest.fixture(autouse=True)
def no_worker_is_left_behind():
    templates = batchfit_processes()
    yield
    assert batchfit_processes() <= templates


@pytest.fixture(autouse=True)
def as_new(monkeypatch):
    """Libraries set variables, which would cost later tests a new template; and collections need not walk them."""
    environment = dict(os.environ)
    torch.manual_seed(0)
    gc.freeze()
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def script(in_tmp_path):
    return Script


@pytest.fixture
def short_trials_only(monkeypatch):
    """For a test whose own bookkeeping looks like a run that changes. Following that would take half a minute."""
    monkeypatch.setattr("batchfit.trial.workload.Workload.may_be_followed", False)

import os

import psutil
import pytest

from tests.support.gpu import Gpu, why_no_gpu

os.environ.update(WANDB_MODE="disabled", RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1")
# Tests run side by side, and so do their workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail, rather than skip, where CUDA tests cannot run")


@pytest.fixture(scope="session")
def gpu(request):
    """A real GPU if there is one, else the emulated one."""
    if reason := why_no_gpu():
        (pytest.fail if request.config.getoption("--require-cuda") else pytest.skip)(reason)
    with Gpu() as device:
        yield device


@pytest.fixture(autouse=True)
def no_worker_is_left_behind():
    yield
    left = []
    for child in psutil.Process().children(recursive=True):
        try:
            if "batchfit.isolation.child" in " ".join(child.cmdline()):
                left.append(child)
        except psutil.Error:
            continue
    assert not left


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path

"""The caller's process, before and after."""

import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from batchfit import BatchFitError, WorkloadError
from tests.support.small import classifier, in_workers, labelled, loss, raising, run_script, start_script


def state(model, optimizer, loader):
    tensors = [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]
    tensors += [torch.get_rng_state(), loader.generator.get_state()]
    return (
        [tensor.tolist() for tensor in tensors],
        [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()],
        repr(optimizer.state_dict()),
        [module.training for module in model.modules()],
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.parametrize(("isolation", "fails"), [("process", False), ("none", False), ("none", True)])
@pytest.mark.usefixtures("short_trials_only")
def test_the_callers_state_is_as_before(isolation, fails):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), classifier())
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(labelled(), shuffle=True, generator=torch.Generator())
    loss(model, labelled()[:]).backward()
    optimizer.step()
    model[1].eval()
    before, calls = state(model, optimizer, loader), []

    def step(model, batch):
        calls.append((random.random(), np.random.rand()))
        return raising(KeyError("bug"))() if fails and len(calls) == 3 else loss(model, batch)

    options = {"step": step, "optimizer": optimizer, "isolation": isolation, "mode": "power", "max_size": 4}
    if fails:
        with pytest.raises(WorkloadError, match="KeyError: 'bug'"):
            in_workers(model, loader, **options)
    else:
        result = in_workers(model, loader, **options)
        assert result.validated == (isolation == "process")
        search_pids = {trial.pid for trial in result.trials[:-1]} | {os.getpid()}
        assert (result.trials[-1].pid not in search_pids) == result.validated
    assert state(model, optimizer, loader) == before


def test_a_lazy_module_is_still_lazy_after_an_in_process_search():
    model = nn.LazyLinear(3)
    in_workers(model, isolation="none", max_size=4)
    assert model.has_uninitialized_params()
    assert model(torch.ones(2, 7)).shape == (2, 3)


def test_what_cannot_be_sent_is_named_and_the_search_runs_in_process():
    model = classifier()
    model[2].guard = threading.Lock()
    result = in_workers(model, max_size=8)
    assert (result.batch_size, result.validated) == (8, False)
    assert any("model.2.guard cannot be sent" in warning for warning in result.warnings)
    with pytest.raises(BatchFitError, match=r"model\.2\.guard"):
        in_workers(model, isolation="process")


UNGUARDED = """
    import dataclasses, torch, batchfit
    from torch.utils.data import DataLoader

    print("top level")
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.enable_flash_sdp(False)

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    class Net(torch.nn.Linear):
        def forward(self, batch):
            assert torch.get_float32_matmul_precision() == "medium" and torch.ones(1).dtype == torch.float64
            assert torch.backends.cudnn.benchmark and not torch.backends.cuda.flash_sdp_enabled()
            assert type(batch) is Batch
            return super().forward(batch.x)

    data = [torch.ones(4)] * 32
    loader = DataLoader(data, num_workers=1, persistent_workers=True, collate_fn=lambda x: Batch(torch.stack(x)))
    next(iter(loader))
    result = batchfit.find_batch_size(Net(4, 2), loader, device="cpu", target_batch_size=8, isolation="process")
    print(result.batch_size, result.validated)
"""


def test_a_script_needs_no_main_guard_and_its_classes_and_settings_travel(tmp_path):
    assert run_script(tmp_path, UNGUARDED).splitlines() == ["top level", "8 True"]


def test_it_works_in_a_real_notebook_kernel():
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()
    cells = [
        "import torch, batchfit\nclass Net(torch.nn.Linear): pass",
        "result = batchfit.find_batch_size(Net(4, 2), [torch.ones(4)] * 9, lambda model, batch: model(batch).sum(), "
        "device='cpu', target_batch_size=8)",
        "assert (result.batch_size, result.validated) == (8, True)",
    ]
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=200, output_hook=lambda _: None)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


STUCK = """
    import pathlib, signal, time, torch, batchfit

    signal.signal(signal.SIGINT, signal.default_int_handler)

    def step(model, batch):
        pathlib.Path("stuck").touch()
        time.sleep(300)

    loader = torch.utils.data.DataLoader([torch.ones(4)] * 99, num_workers=1)
    batchfit.find_batch_size(torch.nn.Linear(4, 2), loader, step, device="cpu", allow_writes=["stuck"])
"""


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_parent_leaves_no_process_and_no_file(tmp_path_factory, how):
    folder, temporary = tmp_path_factory.mktemp("s"), tmp_path_factory.mktemp("t")
    with start_script(folder, STUCK, TMPDIR=str(temporary), TORCHINDUCTOR_CACHE_DIR=str(folder)) as parent:
        try:
            assert eventually((folder / "stuck").exists, 120)
            family = psutil.Process(parent.pid).children(recursive=True)
            parent.send_signal(how)
            parent.wait(60)
        finally:
            parent.kill()
    assert len(family) >= 3  # the worker, its DataLoader worker and the template
    assert eventually(lambda: all(map(is_dead, family)), 30)
    assert not list(temporary.iterdir())

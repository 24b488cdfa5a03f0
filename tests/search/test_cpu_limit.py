"""Real limits on the CPU."""

import sys

import pytest
import torch
from torch import nn

from batchfit import DoesNotFitError
from batchfit.core.requests import Beat
from batchfit.runners.process.parent import Process
from batchfit.runners.waiting import PendingReply, wait_for
from batchfit.runners.watchdog import Timeouts, Watchdog
from tests.support.small import in_workers, labelled, loss, run_script

MLP = """
    import resource, sys, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    model = nn.Sequential(nn.Linear(2, 2048), nn.GELU(), nn.Tanh(), nn.Linear(2048, 2))
    data = TensorDataset(torch.ones(600, 256, 2), torch.ones(600, 256, 2))
"""
REAL_RUN = """
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for features, targets in DataLoader(data, {size}):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(features), targets).backward()
            optimizer.step()
        print("survived")
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_an_mlp_survives_2_gib_at_85_percent_of_the_most(tmp_path):
    search = """
    import batchfit
    options = {"device": "cpu", "memory_limit": "2GiB", "mode": "binsearch", "multiple_of": 8}
    print(batchfit.find_batch_size(model, data, **options).batch_size)
    """
    size = int(run_script(tmp_path, MLP + search))
    assert "survived" in run_script(tmp_path, MLP + REAL_RUN.format(size=size))
    assert "can't allocate memory" in run_script(tmp_path, MLP + REAL_RUN.format(size=int(size / 0.85) + 1))


def test_when_nothing_fits_the_error_says_what_fills_the_memory():
    def wide():
        return nn.Sequential(nn.Linear(4, 10_000), nn.Linear(10_000, 10_000))

    with pytest.raises(
        DoesNotFitError, match=r"size 1 does not fit.*weights 382 MiB.*No batch size can help"
    ) as caught:
        in_workers(wide, memory_limit="1.5GiB")
    assert [(trial.batch_size, trial.outcome) for trial in caught.value.trials] == [
        (2, "out_of_memory"),
        (1, "out_of_memory"),
    ]


def test_a_limit_below_what_the_libraries_need_says_so():
    with pytest.raises(DoesNotFitError, match="raise memory_limit"):
        in_workers(memory_limit="100MiB", isolation="none")


def test_a_leak_is_reported_and_its_worker_replaced():
    def step(model, batch):
        if len(batch[0]) == 2:
            torch.kept_by_the_user = torch.ones(10_000_000)
        return loss(model, batch)

    result = in_workers(data=labelled(4), step=step, mode="power")
    leaky, after = result.trials[:2]
    assert (leaky.baseline_restored, after.baseline_restored) == (False, True)
    assert leaky.pid != after.pid
    assert any("leaked memory: up to 38 MiB" in warning for warning in result.warnings)


def overgrow(parent):
    parent.send("beat", Beat(600 << 20, caps_host=True))
    held = bytearray(b"x") * (900 << 20)
    parent.receive()
    return held


def test_where_no_limit_is_enforced_the_parent_stops_the_worker():
    process = Process(f"{__name__}:overgrow")
    try:
        wait = PendingReply(process, Watchdog(Timeouts(timeout=60), 1))
        wait_for([wait], "cpu")
    finally:
        process.close()
    assert wait.answer.outcome == "out_of_memory"
    assert "over the limit of 600 MiB" in wait.answer.message

"""Ctrl-C, a full GPU and failed output lose neither the model nor finished work."""

import contextlib
import io
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import batchfit
from batchfit.cli import main
from batchfit.runners import offload
from batchfit.runners.process.template import current
from batchfit.sweeps import api, check
from tests.support.files import contents
from tests.support.gpu import MIB, another_process_holding
from tests.support.small import failing_above, in_process, labelled, loss, raising
from tests.sweeps.test_exploration import calls, run, simulated_search  # noqa: F401


def trained_model(width=256, depth=24):
    """Everything is made on the host and copied, since the emulated GPU computes nothing."""
    model = nn.Sequential(nn.Linear(4, width), *(nn.Linear(width, width) for _ in range(depth))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad, first, second = (torch.rand(parameter.shape).cuda() for _ in range(3))
        optimizer.state[parameter] = {"step": torch.tensor(1.0), "exp_avg": first, "exp_avg_sq": second}
    return model, optimizer


def tensors_of(model, optimizer):
    state = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *state]


def bits(model, optimizer):
    tensors = tensors_of(model, optimizer)
    assert all(tensor.untyped_storage().nbytes() for tensor in tensors)
    return [(id(tensor), tensor.detach().cpu().numpy().tobytes()) for tensor in tensors]


def saving(model, batch):
    os.replace("last.pt", "previous.pt")
    torch.save(len(batch[0]), "last.pt")
    return loss(model, batch)


def interrupt_at_random(seed):
    """Presses Ctrl-C up to three times, within the time that the same search has just taken. Returns how it ended."""
    chance, (model, optimizer) = random.Random(seed), trained_model()
    isolation = chance.choice(["process", "none"])
    if isolation == "process" and chance.random() < 0.3:
        current.set(None)  # the search starts a template of its own
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Path("last.pt").write_text("a week of training")
    before = bits(model, optimizer), contents(".")

    def search():
        options = {"mode": "power", "max_size": 4, "isolation": isolation, "progress": False}
        batchfit.find_batch_size(model, labelled(), saving, optimizer, **options)

    def press(delays):
        for delay in delays:
            time.sleep(delay)
            os.kill(os.getpid(), signal.SIGINT)

    def raise_inside_the_search(*_):
        frame = sys._getframe()
        while frame and frame.f_code is not search.__code__:
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    for _ in range(1 + (current.get() is not None)):  # the first may wait for imports
        started = time.monotonic()
        search()
    processes = set(psutil.pids())
    delays = [chance.uniform(0, time.monotonic() - started), *(chance.uniform(0, 0.03) for _ in range(seed % 3))]
    signal.signal(signal.SIGINT, raise_inside_the_search)
    presser = threading.Thread(target=press, args=(delays,))
    presser.start()
    try:
        search()
        ending = "finished"
    except KeyboardInterrupt:
        ending = "interrupted"
    presser.join()
    assert (bits(model, optimizer), contents(".")) == before
    assert all(tensor.is_cuda for tensor in tensors_of(model, optimizer))
    assert not started_here(processes)
    return ending


def started_here(earlier):
    found = []
    for pid in set(psutil.pids()) - earlier:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_ours = process.cwd() == os.getcwd() and process.status() != psutil.STATUS_ZOMBIE
            found += [process.cmdline()] * is_ours
    return found


def test_ctrl_c_at_random_moments_leaves_the_model_and_the_folder_and_no_process(gpu):
    seeds = range(int(os.environ.get("BATCHFIT_INTERRUPTS", 4)))
    endings = [gpu.run(4096, interrupt_at_random, seed) for seed in seeds]
    print(f"{endings.count('interrupted')} of {len(endings)} searches were interrupted")
    assert "interrupted" in endings


def interrupt_while_the_weights_return():
    (model, optimizer), put_back = trained_model(), offload._put_back
    before = bits(model, optimizer)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    offload._put_back = lambda *arguments: (signal.raise_signal(signal.SIGINT), put_back(*arguments))
    with pytest.raises(KeyboardInterrupt):
        batchfit.find_batch_size(model, labelled(), optimizer=optimizer, target_batch_size=4)
    return bits(model, optimizer) == before


def test_ctrl_c_while_the_weights_return_is_delivered_afterwards(gpu):
    assert gpu.run(4096, interrupt_while_the_weights_return)


def search_while_the_gpu_fills():
    (model, optimizer), put_back = trained_model(1024, 4), offload._put_back
    before = bits(model, optimizer)

    def with_no_room(*arguments):
        with another_process_holding(leaving_mib=40):
            put_back(*arguments)

    offload._put_back = with_no_room
    with pytest.raises(batchfit.BatchFitError, match="whole, and are now on the CPU") as caught:
        batchfit.find_batch_size(model, labelled(), optimizer=optimizer, target_batch_size=4)
    assert bits(model, optimizer) == before
    assert all(tensor.is_cpu for tensor in tensors_of(model, optimizer))
    assert torch.cuda.memory_allocated() < MIB
    optimizer.load_state_dict(optimizer.state_dict() if model.to("cuda") else {})
    assert all(tensor.is_cuda for tensor in tensors_of(model, optimizer))
    return caught.value.result.batch_size


def test_with_no_room_to_return_the_model_stays_whole_on_the_host(gpu):
    assert gpu.run(2048, search_while_the_gpu_fills) == 4


def test_ctrl_c_shows_the_trials_so_far(capsys):
    with pytest.raises(KeyboardInterrupt):
        in_process(step=failing_above(4, raising(KeyboardInterrupt())), mode="power")
    said = capsys.readouterr().err
    assert said.count(" fit  ") == 2
    assert "The largest size seen to fit is 4, NOT validated" in said


JOB = """
import torch
def build():
    return {"model": torch.nn.Linear(4, 2), "data": [torch.ones(4)] * 8, "isolation": "none", "device": "cpu"}
"""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_result_is_printed_if_saving_fails_and_saved_if_printing_fails(in_tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("output-job.py").write_text(JOB)
    assert main(["find", "output-job.py:build", "--json", "/dev/full"]) == 2
    said = capsys.readouterr()
    assert "Batch size 8 " in said.out and "/dev/full cannot be written" in said.err
    with open("/dev/full", "wb", 0) as full, monkeypatch.context() as patch:
        for stream in ("stdout", "stderr"):
            patch.setattr(sys, stream, io.TextIOWrapper(full, write_through=True))
        assert main(["find", "output-job.py:build", "--json", "out.json"]) == 2
    assert batchfit.Result.from_json(Path("out.json").read_text()).batch_size == 8


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.usefixtures("calls")
def test_a_preflight_keeps_its_report_through_a_failed_write_and_a_late_error(monkeypatch):
    whole, unsaved = run(), run(json_path="/dev/full")
    assert unsaved.configs == whole.configs and "was not saved" in unsaved.warnings[-1]
    monkeypatch.setattr(api, "safe_size", lambda _: raising(batchfit.WorkloadError("it crashed"))())
    late = run()
    assert (late.configs, late.safe_micro_batch_size) == (whole.configs, None)
    assert "it crashed" in late.warnings[-1]


def test_a_mistyped_flag_keeps_the_journal(in_tmp_path, calls, monkeypatch, capsys):  # noqa: F811
    def interrupted(*arguments, **named):
        return raising(KeyboardInterrupt())() if len(calls) > 2 else simulated_search(*arguments, **named)

    monkeypatch.setenv("XDG_CACHE_HOME", str(in_tmp_path))
    fixed = "heads: {value: 4}, patch: {value: 4}, groups: {value: 1}, attention: {value: a}, constant: {value: kept}"
    Path("s.yaml").write_text(f"parameters: {{{fixed}, width: {{value: 16}}, batch_size: {{values: [1, 2, 3, 4, 5]}}}}")
    command = ["preflight", "s.yaml", "--factory", "tests.sweeps.test_exploration:factory"]
    monkeypatch.setattr(check, "_search", interrupted)
    assert main(command) == 130
    assert "what was measured so far" in capsys.readouterr().err
    journal = contents("batchfit")
    assert main([*command, "--batch-key", "batchsize"]) == 2
    assert contents("batchfit") == journal != {}

"""``batchfit run`` with its net: what it learns, its restarts, and that the run is otherwise the program's own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import batchfit
from batchfit.cli import main, run
from batchfit.core.records import Limit, MemoryUse
from batchfit.net.proof import Proof
from batchfit.programs.answers import Answer
from tests.support.program_template import forking_programs

CARD_MIB = 2048
# No trial can see the spike, as with data that changes.
SPIKING = """
import os, sys, torch
size, accumulation = int(sys.argv[1]), sys.argv[2:]
is_real = "BATCHFIT_START" not in os.environ
model = torch.nn.Sequential(torch.nn.Linear(8, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1))
if "RANK" in os.environ:
    # With both cards in sight, a thread of gloo's now and then makes a context on the other rank's.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model.cuda())
optimizer = torch.optim.AdamW(model.cuda().parameters())
for step in range(1, 21):
    length = 64 + 28 * is_real * (step == 15) * (os.environ.get("RANK", "1") == "1")
    model(torch.zeros(size, length, 8, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
in_host = sum(one["active_size"] for one in torch.cuda.memory_snapshot() if tuple(one["segment_pool_id"]) != (0, 0))
os.write(1, f"done {size} {in_host} {accumulation}\\n".encode())
if "RANK" in os.environ:  # gloo's threads can abort an interpreter that shuts down around them
    del model
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
COMMAND = [sys.executable, "train.py", "{batch_size}"]
SIZE = 1024


def found(accumulation_steps=1, world_size=1, device="cuda:0"):
    plan = batchfit.Plan(SIZE, accumulation_steps, world_size)
    figures = {"device": device, "peak_bytes": 1560 << 20, "budget_bytes": 1748 << 20, "memory": MemoryUse(20 << 20)}
    return batchfit.Result(SIZE, SIZE, Limit.MEMORY, True, plan, [], [], **figures)


def start(folder, words, result=None, proves=False):
    """``batchfit`` in a fork of this process, which the run then replaces. With a result, that is remembered."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = os.path.join(folder, "cache")
    if result:
        run.RememberedAnswer.recall = lambda _: Answer(result, sys.executable)
    if not proves:
        run.prove = lambda *_: Proof(card_bytes=CARD_MIB << 20)
    with open("out", "w") as out, open("err", "w") as err:
        if (child := os.fork()) == 0:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            with forking_programs():
                os._exit(main(words))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code, Path("out").read_text(), " ".join(Path("err").read_text().split())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(SPIKING)
    return str(tmp_path)


def test_a_spike_is_outlived_and_the_next_start_is_smaller_even_after_a_new_search(gpu, folder):
    code, out, said = gpu.run(CARD_MIB, start, folder, ["run", "--", *COMMAND], proves=True)
    size = int(out.split()[1])
    assert (code, out) == (0, f"done {size} 0 []\n") and size > 950
    assert said.count("step 15 overflowed at train.py:14") == 1 and "1 of 20 steps overflowed" in said
    advised = int(said.partition("Batch size ")[2].split()[0])
    assert 0.5 * size < advised < 0.75 * size

    code, out, said = gpu.run(CARD_MIB, start, folder, ["run", "--quiet", "--host-reserve", "0", "--", *COMMAND])
    assert (code, out) == (0, f"done {advised} 0 []\n") and f"lowered to {advised}" in said

    code, _, _ = gpu.run(CARD_MIB, start, folder, ["find", "--json", "r.json", "--", *COMMAND])
    result = json.loads(Path(folder, "r.json").read_text())
    assert (code, result["batch_size"], result["validated"]) == (0, advised, True)
    assert any(f"at {size}" in warning for warning in result["warnings"])
    assert result["host_peak_bytes"] > 100 << 20


def test_one_of_two_ranks_overflows_by_itself(emulated_gpu, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    words = ["run", "--", *launcher, *COMMAND[1:]]
    code, out, said = emulated_gpu.run(CARD_MIB, start, folder, words, found(world_size=2))
    assert (code, out) == (0, f"done {SIZE} 0 []\n" * 2)
    assert "rank 1: step 15 overflowed" in said and "rank 0: step" not in said


def test_a_restart_is_smaller_and_keeps_the_target(emulated_gpu, folder):
    words = ["run", "--host-reserve", "0", "--restarts", "2", "--target-batch-size", "2048", "--", *COMMAND]
    code, out, said = emulated_gpu.run(CARD_MIB, start, folder, [*words, "{accumulation_steps}"], found(2))
    assert (code, out) == (0, "done 512 0 ['4']\n")
    assert "step 15 ran out of memory at train.py:14" in said and "Batch size 512 with 4 accumulation steps" in said
    assert "restart 1 of 2" in said and "restart 2" not in said


def test_without_restarts_it_ends_and_a_target_that_cannot_be_kept_is_refused(gpu, folder):
    words = ["run", "--host-reserve", "32MiB", "--target-batch-size", str(SIZE), "--", *COMMAND]
    code, out, said = gpu.run(CARD_MIB, start, folder, words, found())
    assert (code, out) == (1, "") and "OutOfMemoryError" in said and "starting again" not in said
    code, out, said = gpu.run(CARD_MIB, start, folder, words, found())
    assert (code, out) == (1, "") and "has no {accumulation_steps}" in said and "OutOfMemoryError" not in said


@pytest.fixture
def run_script(in_tmp_path):
    """Of a program with no torch, as if it had been sized on the CPU."""
    starter = (
        "import sys, batchfit.cli.run as run; from batchfit import Result; from batchfit.cli import main;"
        f"run.RememberedAnswer.recall = lambda _: run.Answer(Result.from_json({found(device='cpu').to_json()!r}), '');"
        "sys.exit(main())"
    )

    def begin(text, *options, **variables):
        Path("train.py").write_text(textwrap.dedent(text))
        variables = os.environ | {"XDG_CACHE_HOME": str(in_tmp_path / "cache"), **variables}
        words = [sys.executable, "-c", starter, "run", *options, "--", *COMMAND]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(words, env=variables, text=True, **pipes)

    return begin


@pytest.mark.parametrize("options", [(), ("--restarts", "1")])
def test_input_signals_and_the_exit_status_are_the_programs_own(run_script, in_tmp_path, options):
    Path("sitecustomize.py").write_text("OWN = 5")
    program = """
        import os, signal, sitecustomize, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: print("saved", flush=True))
        print(input(), sitecustomize.OWN, os.getpid(), flush=True)
        time.sleep(60)
    """
    with run_script(program, *options, PYTHONPATH=str(in_tmp_path)) as process:
        print("typed", file=process.stdin, flush=True)
        typed, own, pid = process.stdout.readline().split()
        assert (typed, own, int(pid) == process.pid) == ("typed", "5", not options)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "saved\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        assert process.stderr.read().count("goes on without a reserve") == 1
    with run_script("raise SystemExit(7)", *options) as process:
        assert process.wait() == 7 and "starting again" not in process.stderr.read()


def test_a_program_does_not_outlive_a_killed_run(run_script):
    with run_script("import time; print(flush=True); time.sleep(60)", "--restarts", "1") as process:
        process.stdout.readline()
        started = time.monotonic()
        process.kill()
        assert process.stdout.read() == "" and time.monotonic() < started + 50


@pytest.mark.parametrize("options", [("--host-reserve", "lots"), ("--restarts", "-1")])
def test_bad_options_are_refused_before_any_search(options, capfd):
    assert main(["run", *options, "--", *COMMAND]) == 2
    assert f"{options[0]} must be" in capfd.readouterr().err

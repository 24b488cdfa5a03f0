"""A program that reads what it wrote is sized for its second start too."""

import os
import sys
import textwrap
from pathlib import Path

import pytest

from batchfit.core.records import Outcome
from tests.protection.levels import LEVELS, choose

# ``find`` gives the latest checkpoint or None, and ``save`` writes one. A resumed run has room for 6 samples.
RESUMING = """
first = 0
if path := find():
    first = torch.load(path)["epoch"] + 1
note(first)
for epoch in range(first, 3):
    for (x,) in DataLoader(TensorDataset(torch.ones(64, 4)), size):
        if first and size > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        train(x)
    save(epoch)
"""
IN_ONE_FILE = """
def save(epoch):
    torch.save({"epoch": epoch}, "last.pt")
"""
WAYS = {
    "exists": IN_ONE_FILE + "find = lambda: os.path.exists('last.pt') and 'last.pt'",
    "pathlib": IN_ONE_FILE + "from pathlib import Path\nfind = lambda: Path('last.pt').is_file() and 'last.pt'",
    "try": IN_ONE_FILE
    + textwrap.dedent("""
        def find():
            try:
                return torch.load("last.pt") and "last.pt"
            except FileNotFoundError:
                return None
    """),
    "glob": """
        import glob
        find = lambda: max(glob.glob("out/*/state.pt"), key=os.path.getmtime, default=None)
        def save(epoch):
            os.makedirs("out/partial")
            torch.save({"epoch": epoch}, "out/partial/state.pt")
            os.rename("out/partial", f"out/epoch-{epoch}")
    """,
    "folder": """
        def find():
            if os.path.isdir("out"):
                return "out/" + max(name for name in os.listdir("out") if name.endswith(".pt"))
            os.makedirs("out")
        def save(epoch):
            print(epoch, file=open("out/log.txt", "a"))
            torch.save({"epoch": epoch}, f"out/{epoch}.pt")
    """,
    "link": """
        find = lambda: os.path.exists("latest/state.pt") and "latest/state.pt"
        def save(epoch):
            os.mkdir(f"epoch-{epoch}")
            torch.save({"epoch": epoch}, f"epoch-{epoch}/state.pt")
            os.symlink(f"epoch-{epoch}", "next")
            os.replace("next", "latest")
    """,
}
LOOP = """
for epoch in range(2):
    for (x,) in DataLoader(TensorDataset(torch.ones(64, 4)), size):
        train(x)
"""


@pytest.mark.parametrize("level", [LEVELS[0], LEVELS[1], pytest.param(LEVELS[2], marks=pytest.mark.slow)])
def test_it_is_started_again_from_mid_run(script, level, monkeypatch):
    choose(level, monkeypatch)
    program = script(textwrap.dedent(WAYS["glob"]) + RESUMING)
    result = program.size(max_size=6)
    assert program.notes() == [[2, 0], [2, 1], [6, 0], [6, 1]]
    assert (result.batch_size, result.validated, result.protection, len(result.trials)) == (6, True, level, 2)
    assert sorted(os.listdir()) == ["notes", "train.py"]


def test_the_size_is_one_that_the_second_start_survives(script):
    result = script(WAYS["exists"] + RESUMING).size(max_size=7)
    assert (result.batch_size, result.validated) == (6, True)
    (failed,) = (trial for trial in result.trials if trial.outcome is Outcome.OUT_OF_MEMORY)
    assert failed.batch_size == 7 and failed.message.startswith("When started again from its checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["try", "folder", "pathlib", "link"])
def test_however_it_finds_its_checkpoint(script, way):
    program = script(textwrap.dedent(WAYS[way]) + RESUMING)
    assert program.size(max_size=2).validated
    assert program.notes()[-1] == [2, 1]


@pytest.mark.slow
def test_a_users_own_checkpoint_stays_as_it_is(script):
    import torch

    torch.save({"epoch": 0}, "last.pt")
    before = Path("last.pt").read_bytes()
    program = script(WAYS["exists"] + RESUMING)
    program.size(max_size=2)
    assert program.notes()[:2] == [[2, 1], [2, 2]]
    assert Path("last.pt").read_bytes() == before


@pytest.mark.slow
def test_a_checkpoint_of_the_end_that_only_c_code_reads(script):
    pytest.importorskip("safetensors")
    head = """
from safetensors.torch import load_file, save_file
if resumes := os.path.exists("last.safetensors"):
    model.load_state_dict(load_file("last.safetensors"))
    model(torch.ones(1, 4))
note(resumes)"""
    program = script(head + LOOP + "save_file(model.state_dict(), 'last.safetensors')")
    result = program.size(max_size=4)
    assert program.notes(4) == [[False], [True]]
    assert result.validated and result.coverage.unreached == ()


def test_making_folders_costs_no_start(script):
    head = """
from pathlib import Path
if not os.path.exists("a"):
    os.makedirs("a")
os.makedirs("b/c", exist_ok=True)
Path("d").resolve().mkdir(exist_ok=True)
os.listdir("d")
note()"""
    saves = """
    for folder in ("a", "b/c"):
        torch.save({}, f"{folder}/last.pt")
    Path("d/log.txt").write_text("loss")
"""
    program = script(head + LOOP + saves)
    program.size(max_size=4)
    assert program.notes() == [[2], [4]]


@pytest.mark.slow
def test_a_start_that_reads_nothing_is_tried_once_and_ends_at_its_first_step(script):
    head = "os.makedirs('runs', exist_ok=True)\nrun = len(os.listdir('runs'))\nnote('began', run)"
    program = script(head + LOOP + "    torch.save({}, f'runs/{run}.pt')\nnote('ended', run)")
    assert program.size(max_size=4).validated
    assert program.notes() == [[2, "began", 0], [2, "ended", 0], [2, "began", 1], [4, "began", 0], [4, "ended", 0]]


@pytest.mark.slow
def test_a_program_that_is_done_at_its_second_start(script):
    head = "if os.path.exists('model.pt'):\n    torch.load('model.pt')\n    sys.exit()"
    result = script(head + LOOP + "torch.save({}, 'model.pt')").size(max_size=4)
    assert (result.batch_size, result.validated) == (4, True)


def test_a_second_start_that_crashes_is_said_to_be_unseen(script):
    head = "if os.path.exists('last.pt'):\n    torch.load('last.pt')['scaler']"
    result = script(head + LOOP + "    torch.save({}, 'last.pt')").size(max_size=4)
    assert (result.batch_size, result.validated) == (4, False)
    (gap,) = result.unseen
    assert "second start was not sized" in gap and "KeyError: 'scaler'" in gap


@pytest.mark.slow
def test_a_compiled_function_may_read_a_variable(script):
    head = """
@torch.compile(backend="eager", fullgraph=True)
def scale(x):
    return x * int(os.environ.get("SCALE", "2"))
scale(torch.ones(2))"""
    assert script(head + LOOP).size(max_size=2).validated


@pytest.mark.slow
def test_each_rank_finds_its_own_part(script):
    head = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
part = f"rank-{os.environ['RANK']}.pt"
find = lambda: os.path.exists(part) and part
save = lambda epoch: torch.save({"epoch": epoch}, part)"""
    program = script(head + RESUMING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    assert program.size([*launcher, *program.command[1:]], max_size=2).validated
    assert program.notes()[:4] == [[2, 0], [2, 0], [2, 1], [2, 1]]

"""``batchfit run``, and what makes it search again."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import batchfit
from batchfit.core import host
from batchfit.core.records import Limit
from batchfit.core.settings import Settings
from batchfit.programs.answers import RememberedAnswer
from batchfit.programs.command import Command
from batchfit.programs.records import Inputs


def test_it_becomes_the_real_run_and_remembers(script, in_tmp_path, tmp_path_factory):
    program = script("""
        import sitecustomize
        settings = json.load(open("con" + "fig.json"))
        os.makedirs("out", exist_ok=True)
        done = len(os.listdir("out"))
        for (x,) in DataLoader(TensorDataset(torch.ones(99, 4)), size):
            train(x)
        open(f"out/{done}", "w").close()
        note(os.getpid(), sitecustomize.OWN, "batchfit" in sys.modules)
        sys.exit(7 if done else 0)
    """)
    Path("config.json").write_text("{}")
    Path("sitecustomize.py").write_text("OWN = True")
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("c")), "PYTHONPATH": str(in_tmp_path)}
    options = ["--max-size", "8", "--memory-limit", "2GiB", "--allow-writes", "notes"]

    def run():
        command = [sys.executable, "-m", "batchfit", "run", *options, "--", *program.command]
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
            return process.stderr.read(), process.wait(), process.pid

    _, status, pid = run()
    assert status == 0 and os.listdir("out") == ["0"]
    assert [row[2:] for row in program.notes()] == [[True, True], [True, True], [True, False]]
    assert program.notes()[-1] == [8, pid, True, False]
    said, status, _ = run()
    assert status == 7 and "remembered" in said and len(program.notes()) == 4
    (file,) = Path(variables["XDG_CACHE_HOME"]).rglob("*.json")
    assert f"path {in_tmp_path / 'config.json'}" in json.loads(file.read_text())["inputs"]


@pytest.fixture
def answer(in_tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(in_tmp_path / "cache"))
    monkeypatch.setattr(host, "available_bytes", lambda: 1000)
    for folder in ("images", "packages/torch-2.0.dist-info"):
        Path(folder).mkdir(parents=True)
    for name, text in {"train.py": "read('WIDTH', 'data.h5')", "a.yaml": "a: 1", "data.h5": "0" * 300_000}.items():
        Path(name).write_text(text)
    result = batchfit.Result(8, 8, Limit.MEMORY, True, batchfit.Plan(8), [], [], device="cpu", budget_bytes=1000)
    paths = ({"train.py", "a.yaml"}, {"images"}, {"packages"})
    answer = RememberedAnswer(Command(("python", "{batch_size}")), Settings())
    assert answer.keep(result, Inputs(*(frozenset(map(os.path.abspath, some)) for some in paths))) is None
    assert answer.recall() == result
    return answer


@pytest.mark.parametrize(
    "change",
    [
        lambda _: Path("train.py").write_text("read('width', 'data.h5')"),
        lambda _: Path("a.yaml").write_text("a: 2"),
        lambda _: Path("data.h5").write_text("0" * 300_001),
        lambda _: Path("images/new.png").touch(),
        lambda _: Path("packages/torch-2.0.dist-info").rename("packages/torch-2.1.dist-info"),
        lambda patch: patch.setenv("WIDTH", "9"),
        lambda patch: patch.setattr(host, "available_bytes", lambda: 900),
        lambda _: next(Path("cache").rglob("*.json")).write_text("[broken"),
    ],
    ids=["source", "configuration", "data", "folder", "library", "variable", "less memory", "damaged"],
)
def test_a_change_makes_it_search_again(answer, monkeypatch, change):
    change(monkeypatch)
    assert answer.recall() is None


def test_a_requeued_job_does_not(answer, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    monkeypatch.setattr(host, "available_bytes", lambda: 990)
    Path("train.py").touch()
    Path("job-2.log").touch()
    assert answer.recall().batch_size == 8
    assert RememberedAnswer(Command(("python", "{batch_size}")), Settings(margin=0.1)).recall() is None

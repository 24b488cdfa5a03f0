"""At each level of protection, a search leaves every file as it was, whoever does the writing."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import batchfit
from batchfit.protection.large_files import LARGE_BYTES
from batchfit.protection.patching import active_view
from tests.programs.test_bad_input import eventually
from tests.protection import test_files
from tests.protection.levels import choose, run_guarded
from tests.support.files import contents
from tests.support.gpu import ROOT
from tests.support.small import in_workers, loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts use Linux's programs")
TRAINING = """
for (x,) in DataLoader(TensorDataset(torch.ones(8, 4)), size):
    train(x)
"""
# As C code reports it. No handler of batchfit's sees this call.
NATIVE_WRITE = """
import contextlib
import ctypes
def export(path):
    if ctypes.CDLL(None).open(path.encode(), os.O_WRONLY | os.O_CREAT, 0o644) < 0:
        raise RuntimeError(f"Could not open '{path}': Permission denied")
"""


@pytest.fixture
def in_shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("1")
        yield Path(folder)


def make_project(project):
    from tests.protection.many_writes import KINDS

    assert len(KINDS) >= 30
    for name in ("old_run/log", "stale/log", "doomed/log", "model.pt2", "sample.png", *KINDS):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("1" * 8)
    shutil.copy(Path(__file__).with_name("many_writes.py"), project / "train.py")
    with sqlite3.connect(project / "runs.db") as database:
        database.executescript("create table t (x); insert into t values (1)")
    for words in ("init -q", "add stale", "-c user.name=a -c user.email=a@b commit -qm 1"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)


@pytest.mark.parametrize(
    ("level", "is_other_user"),
    [
        ("redirected", True),
        ("denied", True),
        ("python", True),
        pytest.param("redirected", False, marks=pytest.mark.slow),
        pytest.param("denied", False, marks=pytest.mark.slow),
        pytest.param("python", False, marks=pytest.mark.slow),
    ],
)
def test_a_script_with_every_kind_of_write(tmp_path, monkeypatch, in_shared_memory, level, is_other_user):
    choose(level, monkeypatch)
    project, temporary, home = tmp_path / "project", tmp_path / "t", tmp_path / "home"
    make_project(project)
    for folder in (temporary, home):
        folder.mkdir()
    (temporary / "mine").write_text("1")
    for path in (in_shared_memory, in_shared_memory / "data") if is_other_user and not os.geteuid() else ():
        os.chown(path, 65534, 65534)
    before = [contents(folder) for folder in (project, temporary, in_shared_memory)]
    variables = {
        "HOME": home,
        "HF_HOME": home / "hf",
        "TMPDIR": temporary,
        "TORCHINDUCTOR_CACHE_DIR": home / "compiled",
    }
    variables |= {"IN_SHARED_MEMORY": in_shared_memory / "data", "PYTHONPATH": ROOT, "XDG_CACHE_HOME": home}
    find = [sys.executable, "-m", "batchfit", "find", "--max-size", "2", "--json", home / "result.json"]
    command = [*find, "--allow-writes", "read.json", "--", sys.executable, "train.py", "{batch_size}", level]
    user = [sys.executable, "-m", "tests.support.other_user", tmp_path] if is_other_user else []
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([*user, *command], cwd=project, env=environment, capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    read = json.loads((project / "read.json").read_text())
    (project / "read.json").unlink()
    assert [contents(folder) for folder in (project, temporary, in_shared_memory)] == before
    redirected = ("python", "library", "program", "native") if level == "redirected" else ("python", "library")
    assert {name for name, value in read.items() if value == 7} == {
        name for name in read if name.startswith(redirected)
    }
    assert (home / "hf/downloaded").read_text() == "for real"
    result = batchfit.Result.from_json((home / "result.json").read_text())
    assert (result.batch_size, result.validated, result.protection, result.warnings) == (2, True, level, [])
    assert {str(project / "python_remove"), str(project / "library_h5py")} <= set(result.held_back_writes)
    assert ("the program rm" in result.held_back_writes) == (level == "python")
    assert ("C code could write for real" in done.stdout) == (level == "python")


def test_random_operations_give_what_the_real_file_system_gives(tmp_path, monkeypatch, level):
    seeds = range(20)
    for seed in seeds:
        test_files.fill(tmp_path / f"real/{seed}"), test_files.fill(tmp_path / f"watched/{seed}")

    def sessions(folder):
        found = []
        for seed in seeds:
            os.chdir(tmp_path / folder / str(seed))
            found.append(test_files.random_session(seed, [name for name in test_files.NAMES if "ok" not in name]))
        return found

    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path / "watched")
    assert run_guarded(lambda: sessions("watched"), []) == sessions("real")
    assert contents(tmp_path / "watched") == before


def test_allowed_paths_are_written_whether_or_not_they_exist(in_tmp_path, level):
    os.mkdir("folder")
    Path("file").write_text("old")

    def write():
        os.makedirs("new/inner")
        for path in ("folder/a", "new/inner/b", "new/partial", "new.txt", "other", "next"):
            Path(path).write_text(path)
        os.replace("new/partial", "new/whole")
        os.replace("next", "file")

    run_guarded(write, ["folder", "file", "new", "new.txt"])
    files = {path: content for path, content in contents(in_tmp_path).items() if content}
    expected = {"folder/a": "folder/a", "file": "next", "new/inner/b": "new/inner/b", "new/whole": "new/partial"}
    assert files == {path: text.encode() for path, text in (expected | {"new.txt": "new.txt"}).items()}


def test_a_file_that_is_renamed_while_it_is_copied_out_is_not_left_behind(in_tmp_path, redirected, monkeypatch):
    os.mkdir("signals")
    copy_times = shutil.copystat

    def copy_times_after_the_rename(*arguments, **named):
        Path("signals/copied").touch()
        eventually(Path("signals/renamed").exists)
        copy_times(*arguments, **named)

    def write():
        os.mkdir("new")
        Path("new/partial").write_text("weights")
        eventually(Path("signals/copied").exists)
        os.replace("new/partial", "new/whole")
        Path("signals/renamed").touch()

    monkeypatch.setattr(shutil, "copystat", copy_times_after_the_rename)
    run_guarded(write, ["signals", "new"])
    assert contents(in_tmp_path / "new") == {"whole": b"weights"}


def test_a_large_file_that_is_only_read_is_not_copied(in_tmp_path, redirected):
    for name in ("read", "mapped"):
        Path(name).write_bytes(b"x" * (LARGE_BYTES + 1))
    before = contents(in_tmp_path)

    def read_then_write():
        with open("read", "r+b") as file:
            mapped = np.memmap("mapped")
            assert (file.read(1), mapped[5]) == (b"x", 120)
            assert not any(active_view().copy_of(os.path.abspath(name)) for name in ("read", "mapped"))
            file.write(b"B")
        mapped[0] = 65
        mapped.flush()
        return subprocess.check_output(["head", "-qc2", "read", "mapped"])

    assert run_guarded(read_then_write, []) == b"xBAx"
    assert contents(in_tmp_path) == before


def test_where_the_kernel_redirects_pythons_own_functions_are_left_alone(redirected):
    assert run_guarded(lambda: {type(os.scandir), type(os.stat), type(os.open)} == {type(len)}, [])


def test_a_socket_outside_stays_within_reach(in_tmp_path, level):
    import socket

    with socket.socket(socket.AF_UNIX) as server, tempfile.TemporaryDirectory() as folder:
        server.bind(path := os.path.join(folder, "socket"))
        server.listen()
        assert run_guarded(lambda: socket.socket(socket.AF_UNIX).connect_ex(path), []) == 0


def test_a_step_that_writes_from_c_is_held_back_in_a_worker(in_tmp_path, redirected):
    Path("last.pt").write_text("a week of training")

    def step(model, batch):
        ctypes.CDLL(None).unlink(b"last.pt")
        return loss(model, batch)

    result = in_workers(step=step, target_batch_size=4)
    assert (result.protection, result.held_back_writes) == ("redirected", [str(in_tmp_path / "last.pt")])
    assert contents(in_tmp_path) == {"last.pt": b"a week of training"}


def test_a_trial_that_meets_a_limit_of_the_overlay_runs_again_at_the_next_level(in_tmp_path, redirected, denied):
    os.environ.pop("BATCHFIT_PROTECTION")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as mine:
        path = mine.name

        def step(model, batch):
            Path(path).write_text("7")  # a single file cannot be overlaid
            return loss(model, batch)

        assert in_workers(step=step, target_batch_size=4).protection == "denied"
        assert mine.read() == b""


def test_a_stopped_write_in_the_loop_is_named_and_can_be_allowed(script, denied):
    program = script(f"{NATIVE_WRITE}{TRAINING}    export('out/step.bin')")
    os.mkdir("out")
    with pytest.raises(ValueError, match=r"write to \S+/out/step.bin was stopped.*--allow-writes \S+/out ") as raised:
        program.size(max_size=2)
    assert len(raised.value.trials) == 1 and "failed" not in str(raised.value) and not os.listdir("out")
    assert program.size(max_size=2, allow_writes=["out"]).validated
    assert os.listdir("out") == ["step.bin"]


@pytest.mark.parametrize(("then", "validated"), [("print('done')", True), ("train(torch.ones(9999, 4))", False)])
def test_a_stopped_write_at_the_end_still_gives_a_size(script, in_tmp_path, denied, then, validated):
    program = script(f"{NATIVE_WRITE}{TRAINING}export('model.bin')\n{then}")
    result = program.size(max_size=2)
    assert (result.batch_size, result.validated) == (2, validated)
    assert result.held_back_writes == [str(in_tmp_path / "model.bin")]
    assert any(program.place("raise RuntimeError") in warning for warning in result.warnings) is not validated


DAEMON = "import subprocess; subprocess.run('env -i setsid sleep {} >/dev/null 2>&1 </dev/null &', shell=True)"


def sleepers(seconds):
    return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", seconds]]


@pytest.mark.parametrize("then", ["", "; import os; os.abort()"], ids=["returns", "crashes"])
def test_a_workers_daemon_ends_with_it(level, then):
    seconds = f"91.{os.getpid()}"

    def start():
        exec(DAEMON.format(seconds))
        assert eventually(lambda: sleepers(seconds))
        exec(then.lstrip("; "))

    with pytest.raises(batchfit.WorkloadError, match="SIGABRT") if then else contextlib.nullcontext():
        run_guarded(start, [])
    assert not sleepers(seconds)


@pytest.mark.parametrize("number", [2, 9])
def test_a_programs_daemon_ends_with_a_search_that_is_interrupted_or_killed(in_tmp_path, number):
    seconds = f"92.{os.getpid()}"
    program = [sys.executable, "-c", f"{DAEMON.format(seconds)}; import time; time.sleep(99)", "{batch_size}"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen([sys.executable, "-m", "batchfit", "find", "--", *program], preexec_fn=heed_ctrl_c) as search:
        assert eventually(lambda: sleepers(seconds))
        search.send_signal(number)
    assert eventually(lambda: not sleepers(seconds))

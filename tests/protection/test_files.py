"""Under a guard, files behave as real ones do, and the real ones do not change."""

import functools
import io
import os
import random
import shutil
import sqlite3
import subprocess
import tempfile
import threading
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch

from batchfit.protection import caches
from batchfit.protection.guard import guarded
from batchfit.protection.large_files import LARGE_BYTES
from tests.support.files import contents

NAMES = ("a", "b", "d", "d/a", "d/e", "d/e/f", "n", "n/a", "link", "link/a", "d/../b", "ok", "ok/a", "ok/n")


def fill(folder):
    (folder / "d/e").mkdir(parents=True)
    (folder / "ok").mkdir()
    for name in ("a", "b", "d/a", "d/e/f", "ok/a"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("d")


def write(path, mode):
    with open(path, mode) as file:
        file.write("+")


OPERATIONS = [
    *(lambda one, _, mode=mode: write(one, mode) for mode in ("w", "a", "x", "r+")),
    lambda one, _: Path(one).read_text(),
    lambda one, _: sorted(os.listdir(one)),
    lambda one, _: sorted((entry.path, entry.is_dir()) for entry in os.scandir(one)),
    lambda one, _: os.mkdir(one),
    lambda one, _: os.makedirs(one, exist_ok=True),
    lambda one, _: remove(one),
    lambda one, _: os.rmdir(one),
    lambda one, _: shutil.rmtree(one),
    lambda one, _: os.truncate(one, 1),
    lambda one, _: Path(one).touch(),
    lambda one, other: os.symlink(os.path.basename(other), one),
    lambda one, other: shutil.copy2(one, other),
    *[lambda one, other: os.replace(one, other)] * 3,
]


def random_session(seed, among=NAMES):
    chance, outcomes = random.Random(seed), []
    for _ in range(25):
        number, names = chance.randrange(len(OPERATIONS)), chance.sample(among, 2)
        try:
            outcome = OPERATIONS[number](*names)
        except OSError:
            outcome = "error"
        outcomes.append((number, names, outcome, contents(".")))
    return outcomes


def test_random_operations_give_what_the_real_file_system_gives(tmp_path, monkeypatch):
    for seed in {263, *range(int(os.environ.get("BATCHFIT_FILE_SEEDS", 60)))}:
        real, watched = tmp_path / f"real{seed}", tmp_path / f"watched{seed}"
        fill(real), fill(watched)
        monkeypatch.chdir(real)
        expected, before = random_session(seed), contents(watched, but="ok")
        monkeypatch.chdir(watched)
        with guarded([str(watched / "ok")]):
            found = random_session(seed)
        assert next(((seed, a, b) for a, b in zip(found, expected, strict=True) if a != b), None) is None
        assert contents(watched, but="ok") == before


def through_torch(path):
    torch.save(torch.tensor([7]), path)
    return torch.load(path, mmap=True).item()


def through_torchscript(path):
    module = torch.nn.Linear(1, 1)
    module.bias.data.fill_(7)
    torch.jit.save(torch.jit.script(module), path)
    return torch.jit.load(path).bias.item()


def through_safetensors(path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"x": torch.tensor(7)}, path)
    return safetensors.load_file(path)["x"].item()


def through_tokenizers(path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 7}, "word"))
    tokenizer.save(str(path))
    (vocabulary,) = tokenizer.model.save(os.path.dirname(os.path.abspath(path)), "beside")
    assert "word" in Path(vocabulary).read_text()
    return tokenizers.Tokenizer.from_file(str(path)).token_to_id("word")


def through_numpy(path):
    np.save(path, np.zeros(3))
    np.load(path, mmap_mode="r+")[1] = 7
    np.load(path).tofile(path)
    return np.fromfile(path)[1]


def through_sqlite(path):
    Path(path).unlink(missing_ok=True)
    with sqlite3.connect(path) as database:
        database.executescript("create table t (x); insert into t values (7)")
    return sqlite3.connect(f"file:{path}?mode=ro", uri=True).execute("select x from t").fetchone()[0]


def through_raw_files(path):
    with io.FileIO(path, "w") as file:
        assert isinstance(file, io.FileIO)
        file.write(b"7")
    return int(Path(path).read_bytes())


def through_dispatch_on_raw_files(path):
    write = functools.singledispatch(lambda file: None)
    write.register(io.FileIO)(lambda file: file.write(b"7"))
    with open(path, "wb", buffering=0) as file:
        write(file)
    return int(Path(path).read_bytes())


def through_a_temporary_file(path):
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("7")
    assert subprocess.check_output(["cat", file.name]) == b"7"
    shutil.move(file.name, path)
    return int(Path(path).read_text())


def through_a_new_working_folder(path):
    os.mkdir("run")
    os.chdir("run")
    Path("..", path).write_text("7")
    assert (Path.cwd().name, os.listdir()) == ("run", [])
    os.chdir("..")
    os.rmdir("run")
    return int(Path(path).read_text())


WRITERS = [value for name, value in list(globals().items()) if name.startswith("through_")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", ["old.npy", "new/sub/new.npy"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_library_reads_back_its_writes_and_the_folder_stays(in_tmp_path, writer, path):
    Path("old.npy").write_text("mine")
    with guarded([]) as overlay:
        os.makedirs("new/sub")
        assert writer(path) == 7
        assert str(in_tmp_path / path) in overlay.held_back()
    assert contents(in_tmp_path) == {"old.npy": b"mine"}
    assert not os.path.exists(overlay.spec.folder)


def scratch_bytes(overlay):
    return sum(file.stat().st_size for file in Path(overlay.spec.folder).rglob("*") if file.is_file())


def test_a_large_file_is_copied_only_when_part_of_it_is_written(in_tmp_path):
    for name in ("read", "emptied", "renamed", "log", "mapped"):
        Path(name).write_bytes(b"x" * (LARGE_BYTES + 1))
    with sqlite3.connect("rows.db") as database:
        database.executescript(f"create table t (x); insert into t values (zeroblob({LARGE_BYTES}))")
    before = contents(in_tmp_path)
    with guarded([]) as overlay, open("read", "r+b") as read, open("log", "a") as log:
        mapped, database = np.memmap("mapped"), sqlite3.connect("rows.db")
        assert (read.read(1), mapped[5], np.memmap("mapped", offset=3, shape=(2, 2))[1, 1]) == (b"x", 120, 120)
        assert database.execute("select count(*) from t").fetchone() == (1,)
        Path("emptied").write_text("")
        os.rename("renamed", "moved")
        assert Path("moved").stat().st_size > LARGE_BYTES > 1000 * scratch_bytes(overlay)
        assert [Path(path).name for path in overlay.held_back()] == ["emptied", "moved", "renamed"]

        mapped[0] = 65
        read.write(b"B"), read.flush(), log.write("C"), log.flush()
        database.execute("insert into t values (1)"), database.commit()
        assert (Path("mapped").read_bytes()[:2], Path("read").read_bytes()[:3]) == (b"Ax", b"xBx")
        mapped[1] = 66
        assert (Path("mapped").read_bytes()[:3], Path("log").read_bytes()[-2:]) == (b"ABx", b"xC")
        assert sqlite3.connect("rows.db").execute("select count(*) from t").fetchone() == (2,)
    assert contents(in_tmp_path) == before


def test_a_database_with_a_write_ahead_log_is_read_whole_and_left_alone(in_tmp_path):
    database = sqlite3.connect("rows.db")
    database.executescript("pragma journal_mode=wal; create table t (x); insert into t values (1)")
    before = contents(in_tmp_path)
    with guarded([]), sqlite3.connect("rows.db") as copy:
        copy.execute("insert into t values (2)")
        assert copy.execute("select sum(x) from t").fetchone() == (3,)
    assert contents(in_tmp_path) == before


def test_caches_and_allowed_paths_are_written_and_a_file_in_the_temporary_folder_is_not(in_tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(in_tmp_path / "caches/hf"))
    with tempfile.NamedTemporaryFile() as mine:
        with guarded([str(in_tmp_path / "one.txt")]):
            os.makedirs("caches/hf")
            for path in ("caches/hf/model", "one.txt", "one.txt2", "caches/other", mine.name):
                Path(path).write_text("x")
        assert mine.read() == b""
    assert contents(in_tmp_path) == {"caches": None, "caches/hf": None, "caches/hf/model": b"x", "one.txt": b"x"}


def test_the_callers_other_threads_write_for_real_and_the_trials_do_not(in_tmp_path):
    inside = threading.Event()
    callers = threading.Thread(target=lambda: inside.wait() and Path("callers").touch())
    callers.start()
    with guarded([]):
        inside.set()
        trials = threading.Thread(target=Path("trials").touch)
        trials.start(), trials.join(), callers.join()
        assert sorted(os.listdir()) == ["callers", "trials"]
    assert (os.listdir(), type(open), remove) == (["callers"], type(len), os.remove)


@pytest.mark.parametrize("has_driver", [True, False])
def test_the_drivers_cache_is_made_so_that_its_kernels_are_compiled_once(in_tmp_path, monkeypatch, has_driver):
    monkeypatch.setenv("HOME", str(in_tmp_path))
    monkeypatch.setattr(caches, "_NVIDIA_DRIVER", os.devnull if has_driver else "absent")
    assert (str(in_tmp_path / ".nv") in caches.prepare_caches(creates=True)) == has_driver
    assert (in_tmp_path / ".nv").is_dir() == has_driver

"""A slow scan is kept between searches, while nothing that it rests on has changed."""

import os
import time
from pathlib import Path

import pytest

from batchfit.core.settings import Settings
from batchfit.programs.command import Command
from batchfit.programs.records import Inputs
from batchfit.programs.scans import RememberedScans

FILES = ("train.py", "index.csv", "shards/0.bin", "images/cats/0.png", "tables/deep/0.h5")
SCANS = {"loop 0": (b"\x80scan", 60.0)}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def inputs(in_tmp_path):
    for name in FILES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("read('tables')")
        os.utime(name, (1000, 1000))
    return Inputs(
        files=absolute("train.py", "index.csv"),
        samples=absolute("shards/0.bin"),
        sample_folders=absolute("images/cats"),
        written=absolute("last.pt"),
    )


def absolute(*names):
    return frozenset(map(os.path.abspath, names))


def remembered():
    return RememberedScans(Command(("python", "train.py", "{batch_size}")), Settings())


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_changes_and_keeps_its_size(inputs, name):
    remembered().keep(SCANS, inputs)
    Path("last.pt").touch()
    assert remembered().recall() == {"loop 0": b"\x80scan"}
    Path(name).write_text("read('Tables')")
    assert remembered().recall() == {}


def test_data_that_changed_during_the_search(inputs, cache):
    scans = remembered()
    os.utime("index.csv", (now := time.time(), now))
    scans.keep(SCANS, inputs)
    assert not list(cache.rglob("scans-*"))


def test_data_that_may_come_from_a_server(inputs):
    remembered().keep(SCANS, inputs | Inputs(hosts=frozenset(["database.example"])))
    assert remembered().recall() == {}


@pytest.mark.slow
def test_a_second_search_serves_the_heaviest_sample_with_no_scan(script):
    program = script("""
        import time

        class Lines(torch.utils.data.Dataset):
            def __len__(self):
                return 400

            def __getitem__(self, index):
                time.sleep(0.01 * len(os.sched_getaffinity(0)))
                note("read")
                return {"x": torch.ones(int(open("length.txt").read()) if index == 300 else 2, 4)}

        def pad(samples):
            return nn.utils.rnn.pad_sequence([sample["x"] for sample in samples])

        for step, x in zip(range(12), DataLoader(Lines(), size, True, collate_fn=pad)):
            note(len(x))
            train(x)
    """)

    def search():
        Path("notes").write_text("")
        program.size(max_size=4)
        seen = [what for _, what in program.notes()]
        return seen.count("read") >= 400, max(what for what in seen if what != "read")

    Path("length.txt").write_text("50")
    assert search() == (True, 50)
    assert search() == (False, 50)
    Path("length.txt").write_text("60")
    assert search() == (True, 60)

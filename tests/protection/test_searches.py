"""Whole searches leave the user's files as they were."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

import batchfit
from batchfit.cli import main
from batchfit.lightning import Tuner
from tests.lightning.modules import Module, trainer
from tests.support.files import contents
from tests.support.small import in_workers, loss

BOTH = pytest.mark.parametrize("isolation", ["process", "none"])


class CachedRows(Dataset):
    def __init__(self):
        self.rows, self.index = np.memmap("rows", "float32", "w+", shape=(64, 4)), Path("done").absolute()
        self.index.touch()

    def __len__(self):
        return 64

    def __getitem__(self, row):
        if str(row) not in self.index.read_text().split():
            self.rows[row] = row + 1
            with self.index.open("a") as index:
                index.write(f"{row}\n")
        assert self.rows[row, 0] == row + 1
        return torch.tensor(self.rows[row]), 0


class RemembersItsCache(Dataset):
    def __init__(self):
        self.cached = set()

    def __len__(self):
        return 64

    def __getitem__(self, row):
        if row not in self.cached:
            torch.save(torch.full((4,), row + 1.0), f"{row}.pt")
            self.cached.add(row)
        return torch.load(f"{row}.pt"), 0


@pytest.mark.parametrize(
    ("kind", "isolation", "loading"),
    [
        (CachedRows, "process", {}),
        (CachedRows, "process", {"num_workers": 1}),
        (CachedRows, "none", {}),
        (RemembersItsCache, "process", {}),
        (RemembersItsCache, "none", {}),
    ],
)
def test_a_cache_that_fills_as_it_is_read(in_tmp_path, kind, isolation, loading):
    data = kind()
    before = contents(in_tmp_path)
    result = in_workers(data=DataLoader(data, **loading), isolation=isolation, mode="power", max_size=4)
    assert contents(in_tmp_path) == before
    assert str(in_tmp_path / ("done" if kind is CachedRows else "0.pt")) in result.held_back_writes
    assert batchfit.Result.from_json(result.to_json()) == result
    assert [int(data[row][0][0]) for row in range(64)] == list(range(1, 65))


class Shards(IterableDataset):
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for number in range(16):
            torch.save((torch.ones(4), 0), folder / f"{number}.pt")

    def __iter__(self):
        return (torch.load(file) for file in sorted(self.folder.glob("*.pt")))

    def __del__(self):
        shutil.rmtree(self.folder, ignore_errors=True)


def test_a_dataset_that_removes_its_folder_when_collected(tmp_path):
    data = Shards(tmp_path / "shards")
    assert in_workers(data=data, mode="power").batch_size == 16
    assert len(list(data)) == 16


LOGGED = """
import torch
LOG = open("train.log", "w")
class Net(torch.nn.Linear): ...
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, row): return torch.load("made/row.pt")
def build(config=None):
    import os
    os.makedirs("made", exist_ok=True)
    torch.save(torch.ones(4), "made/row.pt")
    return {"model": Net(4, 1), "data": Rows(), "device": "cpu", "max_size": 4}
"""


@pytest.fixture
def project(in_tmp_path, monkeypatch):
    Path("logged.py").write_text(LOGGED)
    monkeypatch.syspath_prepend(in_tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield in_tmp_path
    sys.modules.pop("logged", None)


@pytest.mark.parametrize(
    "loading", [{}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}]
)
def test_a_log_that_is_opened_on_import(project, loading):
    import logged

    arguments = logged.build()
    print("before the search", file=logged.LOG, flush=True)
    before = contents(project)
    if loading:  # a new interpreter for every pass over the data is slow, so one pass stands for a search
        from batchfit.protection.guard import guarded

        with guarded([]):
            assert len(list(DataLoader(arguments["data"], **loading))) == 8
    else:
        batchfit.find_batch_size(**arguments, target_batch_size=4, progress=False)
    assert contents(project) == before


@pytest.mark.parametrize("command", ["find logged.py:build", "preflight sweep.yaml --factory logged.py:build"])
def test_a_factorys_writes_are_held_back_and_its_trials_read_them(project, command, capsys):
    Path("train.log").write_text("the last run")
    Path("sweep.yaml").write_text("parameters: {batch_size: {value: 4}}")
    before = contents(project)
    assert main([*command.split(), "--allow-writes", "elsewhere"]) == 0
    assert re.search("Held back.* train.log", capsys.readouterr().out)
    assert contents(project) == before
    assert main([*command.split(), "--allow-writes", "made", "--json", "out.json"]) == 0
    assert sorted(contents(project).keys() - before.keys()) == ["made", "made/row.pt", "out.json"]
    assert "/made" not in Path("out.json").read_text()


class Rotating(Module):
    def on_fit_start(self):
        os.mkdir("run")

    def on_train_batch_end(self, *_):
        os.replace("checkpoints/last.pt", "checkpoints/previous.pt")
        torch.save(self.state_dict(), "checkpoints/last.pt")
        self.load_state_dict(torch.load("checkpoints/last.pt"))
        Path("kept.txt").write_text("for real")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_hook_that_rotates_checkpoints(in_tmp_path, local):
    os.mkdir("checkpoints")
    Path("checkpoints/last.pt").write_text("a week of training")
    before, tuner = contents(in_tmp_path), Tuner(trainer())
    assert tuner.scale_batch_size(Rotating(local=local), max_val=4, allow_writes=["kept.txt"]) == 4
    assert contents(in_tmp_path) == before | {"kept.txt": b"for real"}
    assert "checkpoints/previous.pt" in str(tuner.result)


def test_ranks_read_each_others_writes(in_tmp_path):
    def step(model, batch):
        Path(f"{dist.get_rank()}.txt").write_text("here")
        dist.barrier()
        assert Path(f"{1 - dist.get_rank()}.txt").exists()
        return loss(model, batch)

    assert in_workers(step=step, world_size=2, target_batch_size=4).validated
    assert not os.listdir()


def test_real_training_writes_for_real(in_tmp_path):
    batchfit.run_isolated(Path("model.pt").write_text, "trained")
    assert contents(in_tmp_path) == {"model.pt": b"trained"}

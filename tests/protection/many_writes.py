"""A training script with every kind of side effect on files: many_writes.py SIZE LEVEL.

Each function changes something, and returns what it then reads. Where its writes are redirected, that must be 7.
"""

import csv
import ctypes
import json
import logging
import mmap
import multiprocessing
import os
import pickle
import shelve
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import cv2
import datasets
import h5py
import lmdb
import numpy as np
import pandas as pd
import safetensors.torch
import torch

LIBC = ctypes.CDLL(None)
SEVEN = pd.DataFrame({"a": [7]})


def number(path):
    return int(Path(path).read_text())


def gone(path):
    return 7 * (not os.path.lexists(path))


def python_overwrite(path):
    Path(path).write_text("7")
    return number(path)


def python_append(path):
    with open(path, "a") as file:
        csv.writer(file).writerow([7])
    return int(Path(path).read_text().strip()[-1])


def python_truncate(path):
    os.truncate(path, 7)
    return os.path.getsize(path)


def python_map(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        pages[0] = 7
    return Path(path).read_bytes()[0]


def python_remove(path):
    os.remove(path)
    return gone(path)


def python_replace(path):
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("7")
    os.replace(file.name, path)
    return number(path)


def python_rename_folder(path):
    os.rename("old_run", "older_run")
    return gone("old_run") * os.path.exists("older_run/log")


def python_remove_folder(path):
    shutil.rmtree("stale")
    os.mkdir("stale")
    return gone("stale/log")


def python_link(path):
    os.remove(path)
    Path("target").write_text("7")
    os.symlink("target", path)
    return number(path)


def python_temporary_file(path):
    with tempfile.NamedTemporaryFile(dir=".") as file:
        assert os.path.exists(file.name)
    return gone(file.name)


def python_logging(path):
    logging.FileHandler(path, "w").emit(logging.makeLogRecord({"msg": "7"}))
    return number(path)


def python_pickle(path):
    Path(path).write_bytes(pickle.dumps(7))
    return pickle.loads(Path(path).read_bytes())


def python_shelve(path):
    with shelve.Shelf(__import__("dbm.dumb").dumb.open(path)) as shelf:
        shelf["a"] = 7
    return shelve.Shelf(__import__("dbm.dumb").dumb.open(path, "r"))["a"]


def python_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "7")
    return int(zipfile.ZipFile(path).read("a"))


def python_tar(path):
    Path("member").write_text("7")
    with tarfile.open(path, "w") as archive:
        archive.add("member")
    with tarfile.open(path) as archive:
        return int(archive.extractfile("member").read())


def python_sqlite(path):
    with sqlite3.connect("runs.db") as database:
        database.execute("insert into t values (6)")
    return sqlite3.connect("runs.db").execute("select sum(x) from t").fetchone()[0]


def python_fork(path):
    child = multiprocessing.get_context("fork").Process(target=python_overwrite, args=(path,))
    child.start()
    child.join()
    return number(path)


def python_child(path):
    subprocess.run([sys.executable, "-c", f"open({path!r}, 'w').write('7')"], check=True)
    return number(path)


def python_outside_project(path):
    return python_overwrite(os.path.join(tempfile.gettempdir(), "mine"))


def python_shared_memory(path):
    return python_overwrite(os.environ["IN_SHARED_MEMORY"])


def library_numpy(path):
    np.memmap(path, "uint8")[0] = 7
    return np.fromfile(path, "uint8")[0]


def library_torch(path):
    torch.save(7, path)
    return torch.load(path)


def library_export(path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "model.pt2")
    return torch.export.load("model.pt2").module()(torch.tensor([7.0])).item()


def library_safetensors(path):
    safetensors.torch.save_file({"a": torch.tensor(7)}, path)
    return safetensors.torch.load_file(path)["a"].item()


def library_parquet(path):
    SEVEN.to_parquet(path)
    return pd.read_parquet(path)["a"][0]


def library_parquet_in_new_folder(path):
    os.makedirs("out")
    return library_parquet("out/a.parquet")


def library_feather(path):
    SEVEN.to_feather(path)
    return pd.read_feather(path)["a"][0]


def library_h5py(path):
    with h5py.File(path, "w") as file:
        file["a"] = 7
    return h5py.File(path)["a"][()]


def library_lmdb(path):
    with lmdb.open("store", map_size=1 << 20) as store, store.begin(write=True) as change:
        change.put(b"a", b"7")
    with lmdb.open("store", readonly=True) as store, store.begin() as look:
        return int(look.get(b"a"))


def library_opencv(path):
    cv2.imwrite("sample.png", np.full((1, 1), 7, "uint8"))
    return cv2.imread("sample.png")[0, 0, 0]


def library_datasets(path):
    datasets.Dataset.from_dict({"a": [0]}).save_to_disk("rows")
    return datasets.load_from_disk("rows").map(lambda row: {"b": 7})[0]["b"]


def program_shell_remove(path):
    os.system("rm -rf doomed")
    return gone("doomed")


def program_shell_redirect(path):
    os.system(f"echo 7 > {path}")
    return number(path)


def program_move(path):
    subprocess.run(["mv", path, "moved"], capture_output=True)
    return gone(path)


def program_edit(path):
    subprocess.run(["sed", "-i", "s/.*/7/", path])
    return number(path)


def program_git_commit(path):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-qm", "7"])
    return int(subprocess.check_output(["git", "log", "-1", "--format=%s"]))


def native_write(path):
    descriptor = LIBC.open(path.encode(), os.O_WRONLY | os.O_TRUNC)
    LIBC.write(descriptor, b"7", 1)
    return number(path)


def native_remove(path):
    LIBC.unlink(path.encode())
    return gone(path)


def native_new_folder(path):
    LIBC.mkdir(b"made", 0o755)
    return 7 * os.path.isdir("made")


def use_what_must_work():
    Path(source := os.path.join(tempfile.mkdtemp(), "a.c")).write_text("int seven() { return 7; }")
    subprocess.run(["gcc", "-shared", source, "-o", f"{source}.so"], check=True)
    assert ctypes.CDLL(f"{source}.so").seven() == 7
    assert subprocess.check_output("git status --short && git rev-parse HEAD", shell=True)
    os.makedirs(os.environ["HF_HOME"], exist_ok=True)
    Path(os.environ["HF_HOME"], "downloaded").write_text("for real")
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4  # through shared memory


KINDS = {
    name: kind for name, kind in list(globals().items()) if name.startswith(("python", "library", "program", "native"))
}

if __name__ == "__main__":
    level = sys.argv[2]
    use_what_must_work()
    read = {}
    for name, write in KINDS.items():
        if not (level == "python" and name.startswith("native")):  # nothing could stop those
            read[name] = float(write(name))
    Path("read.json").write_text(json.dumps(read))
    model = torch.nn.Linear(8, 1)
    for rows in torch.utils.data.DataLoader(torch.zeros(8, 8), int(sys.argv[1])):
        model(rows).mean().backward()

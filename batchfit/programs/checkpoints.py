"""Which of the files that a program wrote its next start may read, and whether that start did."""

import _io
import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from batchfit.programs.journal import Access, Journal
from batchfit.protection.carrying import Entry, was_read_since_unpacking
from batchfit.protection.spec import GuardSpec
from batchfit.protection.view import View

# A zip archive (torch, NumPy), a pickle, a NumPy array, HDF5, and safetensors' length and header.
_STARTS_LIKE_TENSORS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|.{4}\0{4}\{", re.DOTALL)
_READ_FROM_C = (".safetensors", ".h5", ".hdf5")


class Looks:
    """The paths that the program opened, listed or missed before its first step."""

    def __init__(self, journal: Journal) -> None:
        paths = journal.read()[Access.AT_START]
        self._paths = paths | set(map(os.path.realpath, paths))
        self._on_the_way = {str(parent) for path in self._paths for parent in PurePath(path).parents}

    def would_find(self, entry: Entry) -> bool:
        """In a folder, only tensors count, as logs lie there too."""
        if stat.S_ISLNK(entry.status.st_mode):
            return entry.path in self._paths or entry.path in self._on_the_way
        if not stat.S_ISREG(entry.status.st_mode) or not entry.status.st_size:
            return False
        if entry.path in self._paths:
            return True
        return any(str(parent) in self._paths for parent in PurePath(entry.path).parents) and holds_tensors(entry)

    def series_among(self, entries: Iterable[Entry]) -> frozenset[str]:
        return frozenset(series_of(entry.path) for entry in entries if self.would_find(entry))


def series_of(path: str) -> str:
    """The same for each epoch's file."""
    return re.sub(r"\d+", "0", path)


def holds_tensors(entry: Entry) -> bool:
    try:
        with _io.FileIO(entry.copy) as file:
            return bool(_STARTS_LIKE_TENSORS.match(file.read(9)))
    except OSError:
        return False


def has_read_any(view: View, carried: Mapping[str, float]) -> bool:
    """``carried`` has files from the first start, with their times of modification."""
    opened = Journal(view.spec.folder).read()[Access.FILE]
    if not opened.isdisjoint(carried) or any(view.place(path).path in carried for path in opened):
        return True
    if any(was_read_since_unpacking(view, path, modified_at) for path, modified_at in carried.items()):
        return True
    keeps_no_times = hasattr(os, "ST_NOATIME") and os.statvfs(view.spec.folder).f_flag & os.ST_NOATIME
    return bool(keeps_no_times) and any(path.endswith(_READ_FROM_C) for path in carried)


def mid_run_archive(spec: GuardSpec) -> str:
    return os.path.join(spec.folder, "mid-run.tar")

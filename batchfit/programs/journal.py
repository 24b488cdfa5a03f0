"""What the processes of a trial have read or looked for. Launchers and loaders' workers write here too."""

import _io
import contextlib
import json
import os
from collections import defaultdict
from enum import Enum

from batchfit.programs.records import Inputs


class Access(Enum):
    FILE = "file"
    FOLDER = "folder"  # that was listed
    SOUGHT = "sought"  # a path whose existence was asked
    VARIABLE = "variable"
    SAMPLE = "sample"  # a file that a worker opened
    SAMPLE_FOLDER = "sample folder"  # in place of its files, once there are too many
    HOST = "host"
    AT_START = "at start"  # a path that was opened, listed or found missing before the first step


class Journal:
    def __init__(self, scratch: str) -> None:
        self._file = os.path.join(scratch, "accesses")

    def add(self, access: Access, name: str) -> None:
        with contextlib.suppress(OSError), _io.FileIO(self._file, "a") as file:  # the scratch may be full, or gone
            file.write(json.dumps([access.value, name]).encode() + b"\n")

    def read(self) -> dict[Access, frozenset[str]]:
        found = defaultdict(set)
        with contextlib.suppress(FileNotFoundError), _io.FileIO(self._file) as file:
            for line in file.readall().splitlines():
                with contextlib.suppress(ValueError):  # it is being written
                    access, name = json.loads(line)
                    found[access].add(name)
        return {access: frozenset(found[access.value]) for access in Access}

    def inputs(self) -> Inputs:
        found = self.read()
        return Inputs(
            files=found[Access.FILE],
            folders=found[Access.FOLDER],
            sought=found[Access.SOUGHT],
            variables=found[Access.VARIABLE],
            samples=found[Access.SAMPLE],
            sample_folders=found[Access.SAMPLE_FOLDER],
            hosts=found[Access.HOST],
        )

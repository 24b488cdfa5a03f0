"""Where each path really is, for the processes of a trial. They share one journal, and need no lock on it."""

import _io
import errno
import importlib
import json
import os
import threading
from collections.abc import Mapping
from typing import NamedTuple

# The module behind ``os``, which is never patched.
native = importlib.import_module(os.name)
Changes = dict[str, dict[str, str | None]]  # by folder and name: a location, or None for what was removed

_KERNEL_FOLDERS = ("/proc/", "/sys/")  # their links do not lead where they say
_MOST_LINKS = 40  # as the kernel follows


class Place(NamedTuple):
    path: str  # as the trial knows it: absolute, with no link or ".." in it
    location: str | None  # None if it was removed

    def existing(self) -> str:
        if self.location is None:
            raise os_error(errno.ENOENT, self.path)
        return self.location


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Locations:
    def __init__(self, journal: str, inherited: Mapping[str, Mapping[str, str | None]]) -> None:
        self.changes: Changes = {folder: dict(names) for folder, names in inherited.items()}
        self.own: set[str] = set()  # temporary files and folders that the trial made
        self.open_folders: dict[int, str] = {}
        self.working_folder = Place("", "")
        self._journal = journal
        self._read_bytes = 0
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._folders: dict[str, Place] = {}
        _io.FileIO(journal, "a").close()

    def any_changed(self) -> bool:
        """Reads what any process has added to the journal."""
        if native.stat(self._journal).st_size > self._read_bytes:
            if self._pid != os.getpid():  # another thread may have held it at the fork
                self._lock = threading.RLock()
                self._pid = os.getpid()
            with self._lock, _io.FileIO(self._journal) as file:
                file.seek(self._read_bytes)
                for line in file.readall().split(b"\n")[:-1]:
                    self._read_bytes += len(line) + 1
                    self._apply(*json.loads(line))
                self.forget_folders()
        return bool(self.changes)

    def record(self, kind: str, path: str, *details: str | None) -> None:
        with _io.FileIO(self._journal, "a") as file:
            file.write(json.dumps([kind, path, *details]).encode() + b"\n")
        self.any_changed()

    def is_recorded(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return name in self.changes.get(folder, ())

    def forget_folders(self) -> None:
        self._folders = {}

    def getcwd(self) -> str:
        location = native.getcwd()
        return self.working_folder.path if location == self.working_folder.location else location

    def absolute(self, given: str | bytes | os.PathLike, dir_fd: int | None = None) -> str:
        if os.path.isabs(path := os.fsdecode(given)):
            return path
        if not path:
            raise os_error(errno.ENOENT, path)
        if dir_fd is None:
            return os.path.join(self.getcwd(), path)
        return os.path.join(self.open_folders.get(dir_fd) or native.readlink(f"/proc/self/fd/{dir_fd}"), path)

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> Place:
        head, name = os.path.split(path)
        if head == path:
            return Place(path, path)
        if (folder := self._folders.get(head)) is None:
            folder = self._folders[head] = self.resolve(head, True, links)
        if name in ("", os.curdir, os.pardir):
            if name == os.pardir:  # only a folder that exists has a parent
                native.stat(os.path.join(folder.location, os.curdir) if folder.location else "")
            return self.resolve(os.path.dirname(folder.path)) if name == os.pardir else folder
        path = os.path.join(folder.path, name)
        inside = path if folder.location == folder.path else folder.location and os.path.join(folder.location, name)
        location = self.changes.get(folder.path, {}).get(name, inside)
        if not (follow and location) or path.startswith(_KERNEL_FOLDERS):
            return Place(path, location)
        try:
            target = native.readlink(location)
        except OSError:
            return Place(path, location)
        if links > _MOST_LINKS:
            raise os_error(errno.ELOOP, path)
        return self.resolve(os.path.join(folder.path, target), True, links + 1)

    def _apply(self, kind: str, path: str, location: str | None = None, other: str | None = None) -> None:
        folder, name = os.path.split(path)
        if kind == "own":
            self.own.add(path)
            return
        names = self.changes.setdefault(folder, {})
        # Of two processes that change one path at once, the first wins, and the second then uses its location.
        if kind == "set" and names.get(name, other) != other:
            return
        names[name] = location
        if kind == "move folder":
            assert other is not None
            for inner in [inner for inner in self.changes if f"{inner}{os.sep}".startswith(other + os.sep)]:
                self.changes[path + inner[len(other) :]] = self.changes.pop(inner)

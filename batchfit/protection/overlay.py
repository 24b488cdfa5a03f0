"""A view of the file system in which writes, renames and removals go to a scratch folder."""

import _io
import contextlib
import errno
import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from batchfit.protection.locations import Changes, Locations, Place, native, os_error

_MOST_LISTED_IN_A_FOLDER = 10


@dataclass(frozen=True)
class OverlaySpec:
    """All that another process needs to share the view."""

    folder: str
    allowed: Sequence[str]  # really writable
    temporary_folders: Sequence[str]
    inherited: Changes = field(default_factory=dict)  # those of the caller, if it runs under an overlay itself


def status(location: str | None) -> os.stat_result | None:
    try:
        return native.lstat(location) if location else None
    except (FileNotFoundError, NotADirectoryError):
        return None


class Overlay:
    def __init__(self, spec: OverlaySpec) -> None:
        self.spec = spec
        self.locations = Locations(os.path.join(spec.folder, "journal"), spec.inherited)
        self._scratch = self.locations.resolve(spec.folder).path + os.sep
        self._temporary = {self.locations.resolve(folder).path for folder in spec.temporary_folders}
        self._allowed: tuple[str, ...] = (self._scratch, "/proc/", "/sys/")
        for path in spec.allowed:
            self.allow(path)
        self.before_reading: dict[str, Callable[[], None]] = {}  # by path
        self.at_end = contextlib.ExitStack()
        self.has_ended = False

    def allow(self, path: str) -> None:
        self._allowed += (os.path.join(self.locations.resolve(path).path, ""),)

    def place(self, given: str | bytes | os.PathLike, dir_fd: int | None = None, follow: bool = True) -> Place:
        if (path := self.locations.absolute(given, dir_fd)).startswith(self._scratch):
            return Place(path, path)
        self.locations.any_changed()
        return self.locations.resolve(path, follow)

    def is_allowed(self, place: Place) -> bool:
        path, own = place.path, self.locations.own
        if place.location == path and (path + os.sep).startswith(self._allowed):
            return True
        while own and path not in own and (parent := os.path.dirname(path)) != path:
            path = parent
        return path in own

    def is_direct(self, place: Place) -> bool:
        """Whether its location may be written."""
        return (place.location or "").startswith(self._scratch) or self.is_allowed(place)

    def existing(self, place: Place) -> str:
        if place.location is None:
            raise os_error(errno.ENOENT, place.path)
        return place.location

    def for_library(self, place: Place) -> str:
        """A path to read, for code that may open it from C or through Python's functions again."""
        location = self.existing(place)
        if location == place.path or location.startswith(self._scratch):
            return location
        native.symlink(location, link := self._new_location(place))
        return link

    def for_writing(self, place: Place, keep: bool = True, create: bool = True, is_temporary: bool = False) -> str:
        if self.is_direct(place):
            return self.existing(place)
        if (found := status(place.location)) is None:
            if not create:
                raise os_error(errno.ENOENT, place.path)
            return self.for_creating(place, is_temporary)
        original = self.existing(place)
        if not stat.S_ISREG(found.st_mode):  # a device or a pipe holds nothing, and a folder refuses
            return original
        if not native.access(original, os.W_OK):
            raise os_error(errno.EACCES, place.path)
        location = self._new_location(place)
        with _io.FileIO(location, "w") as copy:
            if keep:
                with _io.FileIO(original) as source:
                    shutil.copyfileobj(source, copy)
        native.chmod(location, stat.S_IMODE(found.st_mode))
        if keep:
            native.utime(location, ns=(found.st_atime_ns, found.st_mtime_ns))
        return self._set(place, location)

    def for_creating(self, place: Place, is_temporary: bool = False) -> str:
        """``is_temporary`` says that the permissions are those that ``tempfile`` asks for."""
        if self.is_direct(place):
            return self.existing(place)
        if status(place.location):
            raise os_error(errno.EEXIST, place.path)
        folder = self._folder_of(place)
        if is_temporary and folder.path in self._temporary and place.location == place.path:
            self.locations.record("own", place.path)
            return place.path
        if place.location == place.path and any(path.startswith(place.path + os.sep) for path in self._allowed):
            return place.path  # a folder on the way to an allowed one
        return self._set(place, self._new_location(place))

    def names(self, place: Place) -> list[str]:
        changed = self.locations.changes.get(place.path, {})
        unchanged = [name for name in native.listdir(self.existing(place)) if name not in changed]
        return unchanged + [name for name, location in list(changed.items()) if status(location)]

    def remove(self, place: Place, is_folder: bool) -> None:
        location = self.existing(place)
        if stat.S_ISDIR(native.lstat(location).st_mode) != is_folder:
            raise os_error(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and self.names(place):
            raise os_error(errno.ENOTEMPTY, place.path)
        if is_direct := self.is_direct(place):
            (native.rmdir if is_folder else native.unlink)(location)
        if not is_direct or self.locations.is_recorded(place.path):
            self.locations.record("set", place.path, None, location)
        self.locations.forget_folders()

    def rename(self, source: Place, target: Place) -> None:
        location = self.existing(source)
        is_folder = stat.S_ISDIR(native.lstat(location).st_mode)
        if self.is_allowed(source) and self.is_allowed(target):
            native.replace(location, target.location)
        elif source.path != target.path:
            self._folder_of(target)
            if target.path.startswith(source.path + os.sep):
                raise os_error(errno.EINVAL, target.path)
            if status(target.location):
                self.remove(target, is_folder)
            if self.is_allowed(source) or self.is_allowed(target):
                _move_by_copying(source.path, target.path, is_folder)
            else:
                if self.is_direct(source):
                    native.rename(location, location := self._new_location(target))
                self.locations.record("move folder" if is_folder else "move", target.path, location, source.path)
                self.locations.record("move", source.path, None)
        self.locations.forget_folders()

    def hides_files(self) -> bool:
        """Whether something that the user has was removed or renamed."""
        return any(location is None and status(path) for path, location in self._own_changes())

    def held_back(self) -> list[str]:
        found = []
        for path, location in self._own_changes():
            now, before = status(location), status(path)
            if (now and (now.st_mtime_ns, now.st_size)) != (before and (before.st_mtime_ns, before.st_size)):
                inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
                found += [path, *itertools.islice(inside, _MOST_LISTED_IN_A_FOLDER)]
        return sorted(set(found))

    def _own_changes(self) -> Iterator[tuple[str, str | None]]:
        self.locations.any_changed()
        for folder, names in list(self.locations.changes.items()):
            inherited = self.spec.inherited.get(folder, {})
            yield from ((os.path.join(folder, n), at) for n, at in list(names.items()) if inherited.get(n, "") != at)

    def _folder_of(self, place: Place) -> Place:
        folder = self.place(os.path.dirname(place.path))
        if not stat.S_ISDIR(native.stat(self.existing(folder)).st_mode):
            raise os_error(errno.ENOTDIR, place.path)
        if not native.access(folder.location, os.W_OK):
            raise os_error(errno.EACCES, place.path)
        return folder

    def _new_location(self, place: Place) -> str:
        """It keeps the name, since libraries read extensions."""
        native.mkdir(folder := self._scratch + secrets.token_hex(8))
        return os.path.join(folder, os.path.basename(place.path))

    def _set(self, place: Place, location: str) -> str:
        self.locations.record("set", place.path, location, place.location)
        return self.existing(self.place(place.path, follow=False))


def _move_by_copying(source: str, target: str, is_folder: bool) -> None:
    """Through the patched functions, which send each side where it belongs."""
    if is_folder:
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
        os.unlink(source)

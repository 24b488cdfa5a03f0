"""Where the kernel cannot redirect writes, Python's file functions do: a view that is kept in a journal."""

import _io
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator

from batchfit.core.records import Protection
from batchfit.protection.locations import Changes, Locations, Place, native, os_error
from batchfit.protection.mounts import is_within
from batchfit.protection.moving import move_by_copying, replace_or_copy
from batchfit.protection.spec import GuardSpec
from batchfit.protection.view import View, status


class Overlay(View):
    def __init__(self, spec: GuardSpec, level: Protection) -> None:
        super().__init__(spec, level)
        self.locations = Locations(os.path.join(spec.folder, "journal"), spec.inherited)
        self._scratch = spec.folder + os.sep
        allowed = [spec.folder, "/proc", "/sys", *spec.writable]
        self._temporary = {"/dev/shm"}
        if level is Protection.PYTHON:  # otherwise the kernel would refuse these
            allowed += spec.awaited
            self._temporary.add(spec.temporary_folder)
        self._allowed = tuple(os.path.join(path, "") for path in allowed)
        self._linked = os.path.join(spec.folder, "tmp", "")  # it has links to the user's temporary files

    def place(self, given: str | bytes | os.PathLike, dir_fd: int | None = None, follow: bool = True) -> Place:
        path = self.locations.absolute(given, dir_fd)
        if path.startswith(self._scratch) and not path.startswith(self._linked):
            return Place(path, path)
        self.locations.any_changed()
        return self.locations.resolve(path, follow)

    def is_allowed(self, place: Place) -> bool:
        path = place.path
        own = self.locations.own
        if place.location == path and (path + os.sep).startswith(self._allowed):
            return True
        while own and path not in own and (parent := os.path.dirname(path)) != path:
            path = parent
        return path in own

    def is_direct(self, place: Place) -> bool:
        return (place.location or "").startswith(self._scratch) or self.is_allowed(place)

    def copy_of(self, path: str) -> str | None:
        location = self.place(path, follow=False).location
        return location if location != path and status(location) else None

    def names_in(self, path: str) -> list[str]:
        return self.names(self.place(path))

    def for_library(self, place: Place) -> str:
        """A path to read, for code that may open it from C or through Python's functions again."""
        location = place.existing()
        if location == place.path or location.startswith(self._scratch):
            return location
        native.symlink(location, link := self._new_location(place))
        return link

    def for_writing(self, place: Place, keep: bool = True, create: bool = True, is_temporary: bool = False) -> str:
        if self.is_direct(place):
            return place.existing()
        if (found := status(place.location)) is None:
            if not create:
                raise os_error(errno.ENOENT, place.path)
            return self.for_creating(place, is_temporary)
        original = place.existing()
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

    def for_writing_folder(self, place: Place) -> str:
        """For a library that writes several files in it. A folder that the user has is copied whole."""
        if self.is_direct(place) or not status(place.location):
            return self.for_writing(place)
        shutil.copytree(place.path, location := self._new_location(place))
        return self._set(place, location)

    def for_creating(self, place: Place, is_temporary: bool = False) -> str:
        """``is_temporary`` says that the permissions are those that ``tempfile`` asks for."""
        if self.is_direct(place):
            return place.existing()
        if status(place.location):
            raise os_error(errno.EEXIST, place.path)
        folder = self._folder_of(place)
        if is_temporary and folder.path in self._temporary and place.location == place.path:
            self.locations.record("own", place.path)
            return place.path
        if place.location == place.path and any(is_within(path, place.path) for path in self._allowed):
            return place.path  # a folder on the way to an allowed one
        return self._set(place, self._new_location(place))

    def names(self, place: Place) -> list[str]:
        changed = self.locations.changes.get(place.path, {})
        unchanged = [name for name in native.listdir(place.existing()) if name not in changed]
        return unchanged + [name for name, location in list(changed.items()) if status(location)]

    def remove(self, place: Place, is_folder: bool) -> None:
        location = place.existing()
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
        location = source.existing()
        is_folder = stat.S_ISDIR(native.lstat(location).st_mode)
        if self.is_allowed(source) and self.is_allowed(target):
            replace_or_copy(native.replace, location, target.existing())
        elif source.path != target.path:
            self._folder_of(target)
            if target.path.startswith(source.path + os.sep):
                raise os_error(errno.EINVAL, target.path)
            # A file that was allowed by name may be written, but the kernel would not let it be removed.
            if status(target.location) and (is_folder or target.path not in self.spec.writable):
                self.remove(target, is_folder)
            if self.is_allowed(source) or self.is_allowed(target):
                move_by_copying(source.path, target.path)
            else:
                if self.is_direct(source):
                    native.rename(location, location := self._new_location(target))
                self.locations.record("move folder" if is_folder else "move", target.path, location, source.path)
                self.locations.record("move", source.path, None)
        self.locations.forget_folders()

    def changes(self) -> Iterator[tuple[str, str | None]]:
        self.locations.any_changed()
        for folder, names in list(self.locations.changes.items()):
            inherited = self.spec.inherited.get(folder, {})
            yield from ((os.path.join(folder, n), at) for n, at in list(names.items()) if inherited.get(n, "") != at)

    def redirected_paths(self) -> Changes:
        self.locations.any_changed()
        return {folder: dict(names) for folder, names in self.locations.changes.items()}

    def remove_temporary_files(self) -> None:
        self.locations.any_changed()
        for path in self.locations.own:
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            elif os.path.lexists(path):
                os.unlink(path)

    def _folder_of(self, place: Place) -> Place:
        folder = self.place(os.path.dirname(place.path))
        if not stat.S_ISDIR(native.stat(folder.existing()).st_mode):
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
        return self.place(place.path, follow=False).existing()

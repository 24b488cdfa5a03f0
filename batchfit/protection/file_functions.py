"""Python's file functions under an overlay."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from batchfit.protection import large_files
from batchfit.protection.locations import Place, native, os_error
from batchfit.protection.overlay import Overlay
from batchfit.protection.patching import Handler, Handlers
from batchfit.protection.view import status

Function = Callable[..., Any]
Path = str | bytes | os.PathLike

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS, _NO_FOLLOW = getattr(os, "O_TMPFILE", -1), getattr(os, "O_NOFOLLOW", 0)


def _os_open(
    overlay: Overlay, _: object, path: Path, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> int:
    is_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    place = overlay.place(path, dir_fd, follow=not (is_new or flags & _NO_FOLLOW))
    if bring_up_to_date := overlay.before_reading.get(place.path):
        bring_up_to_date()
        place = overlay.place(place.path)
    if is_new:
        location = overlay.for_creating(place, is_temporary=mode == 0o600)
    elif flags & _WRITING and flags & _NAMELESS != _NAMELESS:
        location = overlay.for_writing(place, keep=not flags & os.O_TRUNC, create=bool(flags & os.O_CREAT))
    else:
        location = place.existing()
    descriptor = native.open(location, flags, mode)
    overlay.locations.open_folders[descriptor] = place.path
    return descriptor


def _open(overlay: Overlay, original: Function, file: Path | int, mode: str = "r", *rest: Any, **named: Any) -> object:
    only_reads = mode in ("r", "rb", "rt")
    if only_reads and not overlay.locations.any_changed() and not overlay.before_reading:
        return original(file, mode, *rest, **named)
    if isinstance(file, int) or named.get("opener") or any(map(callable, rest)):
        return original(file, mode, *rest, **named)
    keeps_content = not only_reads and "w" not in mode and "x" not in mode
    if keeps_content and not isinstance(original, type) and large_files.is_large(overlay, place := overlay.place(file)):
        return large_files.open_lazily(overlay, place, file, mode, *rest, **named)
    return original(file, mode, *rest, **named | {"opener": partial(_os_open, overlay, None, mode=0o666)})


def _looking(follow: bool) -> Handler:
    def handler(overlay: Overlay, original: Function, path: Path | int, *rest: object, **named: Any) -> object:
        if not isinstance(path, (str, bytes, os.PathLike)) or not overlay.locations.any_changed():
            return original(path, *rest, **named)
        place = overlay.place(path, named.pop("dir_fd", None), named.get("follow_symlinks", follow))
        location = place.existing()
        return original(os.fsencode(location) if isinstance(path, bytes) else location, *rest, **named)

    return handler


def _access(overlay: Overlay, original: Function, *arguments: object, **named: object) -> bool:
    try:
        return _looking(True)(overlay, original, *arguments, **named)
    except FileNotFoundError:
        return False


def _set_metadata(overlay: Overlay, original: Function, path: Path | int, *rest: object, **named: Any) -> None:
    """Times and permissions are not worth a copy of the file."""
    if isinstance(path, int):
        original(path, *rest, **named)
    elif overlay.is_direct(place := overlay.place(path, named.pop("dir_fd", None), named.get("follow_symlinks", True))):
        original(place.location, *rest, **named)
    elif not status(place.location):
        raise os_error(errno.ENOENT, place.path)


def _truncate(overlay: Overlay, original: Function, path: Path | int, length: int) -> None:
    if not isinstance(path, int):
        path = overlay.for_writing(overlay.place(path), keep=length > 0, create=False)
    original(path, length)


def _create(overlay: Overlay, original: Function, path: Path, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    original(overlay.for_creating(overlay.place(path, dir_fd, follow=False), is_temporary=mode == 0o700), mode)


def _symlink(overlay: Overlay, original: Function, src: Path, dst: Path, *rest: object, **named: Any) -> None:
    original(src, overlay.for_creating(overlay.place(dst, named.pop("dir_fd", None), follow=False)), *rest, **named)
    overlay.locations.forget_folders()


def _link(overlay: Overlay, original: Function, src: Path, dst: Path, **named: Any) -> None:
    source, target = _two_places(overlay, src, dst, named)
    if overlay.is_allowed(source) and overlay.is_allowed(target):
        original(source.path, target.path)
    elif overlay.copy_of(source.path) and overlay.is_direct(source) and not overlay.is_allowed(target):
        original(source.location, overlay.for_creating(target))
    else:  # writing to a second name would change the first
        with open(source.path, "rb") as content, open(target.path, "xb") as copy:
            shutil.copyfileobj(content, copy)


def _rename(overlay: Overlay, _: object, src: Path, dst: Path, **named: Any) -> None:
    overlay.rename(*_two_places(overlay, src, dst, named))


def _two_places(overlay: Overlay, src: Path, dst: Path, named: dict[str, Any]) -> tuple[Place, Place]:
    return overlay.place(src, named.get("src_dir_fd"), False), overlay.place(dst, named.get("dst_dir_fd"), False)


def _remove(is_folder: bool, overlay: Overlay, _: object, path: Path, *, dir_fd: int | None = None) -> None:
    overlay.remove(overlay.place(path, dir_fd, follow=False), is_folder)


def _chdir(overlay: Overlay, original: Function, path: Path | int) -> None:
    overlay.locations.working_folder = place = _folder(overlay, path)
    original(place.existing())


def _folder(overlay: Overlay, path: Path | int | None) -> Place:
    return overlay.place(os.curdir, path) if path is None or isinstance(path, int) else overlay.place(path)


def _is_unchanged(overlay: Overlay, path: Path | int | None) -> bool:
    if not overlay.locations.any_changed():
        return True
    place = _folder(overlay, path)
    if place.path in overlay.locations.changes or not (isinstance(path, int) or place.location == place.path):
        return False
    try:  # the way there may lead through a link or a folder that only the trial has
        return os.path.samestat(native.stat(os.curdir if path is None else path), native.stat(place.existing()))
    except OSError:
        return False


def _listdir(overlay: Overlay, original: Function, path: Path | int | None = None) -> list[str] | list[bytes]:
    if _is_unchanged(overlay, path) and not overlay.locations.working_folder.path:
        return original(path)
    names = overlay.names(_folder(overlay, path))
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


class _Entry:
    """What ``os.DirEntry`` offers."""

    def __init__(self, folder: Place, given: Any, name: Any) -> None:
        self.name = name
        self._full = os.path.join(folder.path, os.fsdecode(name))
        self.path = name if isinstance(given, int) else os.path.join(os.curdir if given is None else given, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._full).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._full) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._full) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(os.lstat(self._full).st_mode)

    def is_junction(self) -> bool:
        return False


class _Entries(io.IOBase):
    """An iterator that can be closed, and used in ``with``."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> Any:
        return next(self._entries)


def _scandir(overlay: Overlay, original: Function, path: Path | int | None = None) -> object:
    if _is_unchanged(overlay, path) and not overlay.locations.working_folder.path:
        return original(path)
    return _Entries(map(partial(_Entry, _folder(overlay, path), path), _listdir(overlay, original, path)))


HANDLERS: Handlers = {
    "io": {"open|FileIO": _open},
    "os": {
        "open": _os_open,
        "stat|statvfs|listxattr|getxattr": _looking(follow=True),
        "lstat|readlink": _looking(follow=False),
        "access": _access,
        "chmod|chown|utime|setxattr|removexattr": _set_metadata,
        "truncate": _truncate,
        "mkdir|mkfifo": _create,
        "symlink": _symlink,
        "link": _link,
        "rename|replace": _rename,
        "remove|unlink": partial(_remove, False),
        "rmdir": partial(_remove, True),
        "chdir": _chdir,
        "getcwd": lambda overlay, _: overlay.locations.getcwd(),
        "listdir": _listdir,
        "scandir": _scandir,
    },
}

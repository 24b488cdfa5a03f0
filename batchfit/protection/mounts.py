"""Build a mount namespace in which the whole file system is an overlay, whose changes go to the scratch folder."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from batchfit.protection import linux
from batchfit.protection.spec import GuardSpec

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
# Only root may let a folder be renamed; others keep the overlay's marks in user attributes. Without "volatile",
# the end of a trial would wait for the whole disk to be synced.
_OVERLAY_OPTIONS = ("redirect_dir=on,index=off,volatile", "userxattr,index=off,volatile")


def enter_new_namespace() -> None:
    try:
        linux.unshare(linux.NEW_MOUNTS)
    except OSError:
        user = os.geteuid()
        group = os.getegid()
        if user == 0:  # in a user namespace, root could no longer read other users' files
            raise
        linux.unshare(linux.NEW_USERS | linux.NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.mount(None, "/", flags=linux.RECURSIVE | linux.PRIVATE)


class MountTree:
    """Lives once, in a process that has just entered a namespace of its own.

    It starts from a read-only copy of every mount, so that whatever cannot be overlaid is at least not written. It
    covers that with overlays, lets the allowed paths through, and then puts the whole in place of the root.
    """

    def __init__(self, spec: GuardSpec, written_folders: Iterable[str]) -> None:
        """``written_folders`` are those that the trial is likely to write in."""
        self._spec = spec
        self._root = os.path.join(spec.folder, "root")
        self._written_folders = [os.path.realpath(folder) for folder in written_folders if os.path.isdir(folder)]
        self._mount_points = _mount_points()
        self._layers: dict[str, str] = {}
        self._attempts = 0

    def build(self) -> dict[str, str]:
        """Returns the folder of changes for each overlay. Raises OSError if the working folder gets none."""
        os.mkdir(self._root)
        self._bind("/", is_writable=False)
        self._cover("/", is_shown=True)
        for folder in filter(os.path.isdir, _KERNEL_FOLDERS):
            self._bind(folder, is_writable=True)
        self._separate_shared_memory()
        # Through an overlay, a socket is only a name that nobody listens on.
        for path in (*_listening_sockets(), _mps_folder()):
            with contextlib.suppress(OSError):
                self._bind(path, is_writable=True)
        for path in (*self._spec.writable, self._spec.folder):
            self._bind(path, is_writable=True, with_mounts_below=path != self._spec.folder)
        if os.access(".", os.W_OK) and _is_read_only(self._root + os.getcwd()):
            raise OSError("the working folder cannot be overlaid")
        linux.mount(self._root, "/", flags=linux.MOVE)
        return self._layers

    def _cover(self, path: str, is_shown: bool) -> None:
        """``is_shown`` says that the read-only copy of this path is in sight, and not hidden by an overlay above it."""
        if path in _KERNEL_FOLDERS:
            return
        below = [point for point in self._mount_points if point != path and is_within(point, path)]
        nearest = [one for one in below if not any(other != one and is_within(one, other) for other in below)]
        is_folder = os.path.isdir(path)
        takes_writes = is_folder and os.access(path, os.X_OK) and not _is_read_only(path)
        is_overlaid = takes_writes and self._overlay(path, self._spec.folder)
        if not is_overlaid and not is_shown:
            self._bind(path, is_writable=False)
        # Only root may overlay a folder that has mounts below it. Others overlay each of its folders.
        inner = _subfolders(path) if takes_writes and below and not is_overlaid else nearest
        for folder in inner:
            with contextlib.suppress(OSError):  # a mount of another user's, or one that is gone
                self._cover(folder, is_shown=not is_overlaid)

    def _overlay(self, path: str, store: str) -> bool:
        self._attempts += 1
        changes, work = (os.path.join(store, name, str(self._attempts)) for name in ("changes", "work"))
        os.makedirs(work)
        self._make_like(path, changes)
        # In a user namespace the kernel cannot copy a folder of another owner or group, so it is made beforehand.
        for folder in (one for one in self._written_folders if is_within(one, path) and os.geteuid()):
            parts = Path(folder).relative_to(path).parts
            for count in range(1, len(parts) + 1):
                self._make_like(os.path.join(path, *parts[:count]), os.path.join(changes, *parts[:count]))
        folders = {"lowerdir": path, "upperdir": changes, "workdir": work}
        named = ",".join(f"{name}=" + re.sub(r"[\\,:]", r"\\\g<0>", folder) for name, folder in folders.items())
        for options in _OVERLAY_OPTIONS:
            with contextlib.suppress(OSError):
                linux.mount("overlay", self._root + path, "overlay", options=f"{named},{options}")
                self._layers[path] = changes
                return True
        return False

    def _separate_shared_memory(self) -> None:
        """Older C libraries refuse an overlay there. So it is a new one of the same size, with the old entries."""
        if not os.path.isdir(_SHARED_MEMORY) or os.path.exists(_mps_folder()):  # NVIDIA's MPS server shares it
            return
        room = os.statvfs(_SHARED_MEMORY)
        options = f"mode=1777,size={max(1, room.f_bavail) * room.f_frsize}"
        linux.mount("tmpfs", self._root + _SHARED_MEMORY, "tmpfs", options=options)
        for entry in os.scandir(_SHARED_MEMORY):
            with contextlib.suppress(OSError):  # they come and go
                if entry.is_dir():
                    os.mkdir(self._root + entry.path)
                    self._cover(entry.path, is_shown=False)
                else:
                    Path(self._root + entry.path).touch()
                    self._bind(entry.path, is_writable=False)

    def _bind(self, path: str, is_writable: bool, with_mounts_below: bool = True) -> None:
        linux.mount(path, self._root + path, flags=linux.BIND | (linux.RECURSIVE if with_mounts_below else 0))
        if not is_writable:
            linux.make_read_only(self._root + path)

    @staticmethod
    def _make_like(original: str, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        found = os.stat(original)
        with contextlib.suppress(OSError):  # only root may
            os.chown(folder, found.st_uid, found.st_gid)
        os.chmod(folder, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _subfolders(path: str) -> list[str]:
    return [entry.path for entry in os.scandir(path) if entry.is_dir(follow_symlinks=False)]


def _mount_points() -> list[str]:
    rows = (line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    escaped = (row[4] for row in rows)
    return sorted({os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), one)) for one in escaped})


def _listening_sockets() -> set[str]:
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {os.path.realpath(os.fsdecode(row[7])) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return {path for path in paths if os.access(path, os.F_OK) and Path(path).is_socket()}


def _mps_folder() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")

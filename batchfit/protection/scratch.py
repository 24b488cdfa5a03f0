"""The caller's side of a scratch copy."""

import contextlib
import os
import secrets
import shutil
import stat
import tempfile
import threading
import time

from batchfit.core.records import Protection
from batchfit.core.settings import Paths, allowed_names, allowed_paths, one_of
from batchfit.protection.caches import compile_cache, prepare_caches
from batchfit.protection.locations import native
from batchfit.protection.overlay import Overlay
from batchfit.protection.patching import active_view
from batchfit.protection.spec import Confinement, GuardSpec, read_confinement
from batchfit.protection.view import MountedView, View, status

LEVEL_VARIABLE = "BATCHFIT_PROTECTION"
_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR = 0.1, 10  # so that copying out takes at most a tenth of the time


def strongest_level() -> Protection:
    """The first to try. Trials see what a guarded caller has written only at that caller's level."""
    levels = list(Protection)
    asked = Protection(one_of(os.environ.get(LEVEL_VARIABLE) or levels[0], list(map(str, levels)), LEVEL_VARIABLE))
    enclosing = active_view()
    return Protection.weakest([asked, enclosing.level if enclosing else None]) or asked


def view_of(spec: GuardSpec) -> View:
    confinement = read_confinement(spec.folder) or Confinement()
    if confinement.level is Protection.REDIRECTED:
        return MountedView(spec, confinement.layers)
    return Overlay(spec, confinement.level)


class Scratch:
    """Made before the processes that share it, and closed after them, which removes it.

    Meanwhile it copies out what they write to allowed paths that did not exist yet.
    """

    def __init__(self, allowed: Paths | None, strongest: Protection, planted: tuple[str, ...] = ()) -> None:
        enclosing = active_view()
        temporary = os.path.realpath(tempfile.gettempdir())
        # An overlay cannot keep its changes on another overlay. The name is short, as sockets' paths have a limit.
        folder = os.path.join(enclosing.spec.folder if enclosing else temporary, f"bf-{secrets.token_hex(4)}")
        caches = prepare_caches(creates=strongest is not Protection.PYTHON)
        paths = list(dict.fromkeys(map(os.path.realpath, [*allowed_paths(allowed), *caches])))
        self.spec = GuardSpec(
            folder,
            writable=tuple(path for path in paths if status(path)),
            awaited=tuple(path for path in paths if not status(path)),
            names=tuple(allowed_names(allowed)),
            strongest=strongest,
            temporary_folder=temporary,
            compile_cache=compile_cache(),
            enclosing=enclosing.spec.folder if enclosing else None,
            inherited=enclosing.redirected_paths() if isinstance(enclosing, Overlay) else {},
            planted=planted,
        )
        os.mkdir(folder, 0o700)
        self._copies_out = bool(self.spec.awaited) and strongest is not Protection.PYTHON  # which writes them for real
        # The time and size at which each file was last copied out. None while its first copy is unfinished.
        self._copied: dict[str, tuple[int, int] | None] = {}
        self._closing = threading.Event()
        self._copier = threading.Thread(target=self._keep_copying, daemon=True)
        try:
            self.spec.save()
        except OSError:
            remove_tree(folder)
            raise
        self._copier.start()

    def view(self) -> View:
        return view_of(self.spec)

    def close(self) -> None:
        self._closing.set()
        self._copier.join()
        try:
            self._copy_out()
            if isinstance(view := self.view(), Overlay):
                view.remove_temporary_files()
        except OSError:
            if os.path.isdir(self.spec.folder):  # else another rank has removed it
                raise
        finally:
            remove_tree(self.spec.folder)

    def _keep_copying(self) -> None:
        pause = _LEAST_PAUSE_SECONDS
        while self._copies_out and not self._closing.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(OSError):  # the trial is changing it; ``close`` copies once more
                self._copy_out()
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - started))

    def _copy_out(self) -> None:
        if not self._copies_out:
            return
        view = self.view()
        earlier = self._copied
        present: set[str] = set()
        for path in self.spec.awaited:
            if view.copy_of(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._copy(view, path, present)
        for path in sorted(earlier.keys() - present, reverse=True):  # the trial has since removed or renamed these
            del earlier[path]
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def _copy(self, view: View, target: str, present: set[str]) -> None:
        if (source := view.copy_of(target)) is None:
            return
        found = native.lstat(source)
        present.add(target)
        self._copied.setdefault(target, None)  # the trial may rename it in mid-copy, and it must then be removed
        if stat.S_ISDIR(found.st_mode):
            os.makedirs(target, exist_ok=True)
            for name in view.names_in(target):
                self._copy(view, os.path.join(target, name), present)
        elif self._copied.get(target) != (found.st_mtime_ns, found.st_size):
            if stat.S_ISLNK(found.st_mode) and os.path.lexists(target):
                os.unlink(target)
            if stat.S_ISLNK(found.st_mode) or stat.S_ISREG(found.st_mode):
                shutil.copy2(source, target, follow_symlinks=False)
        self._copied[target] = found.st_mtime_ns, found.st_size


def remove_tree(folder: str) -> None:
    """Also folders with no permissions, as an overlay leaves one, and a trial may."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)

"""Put a process, or one thread of it, under an overlay."""

import contextlib
import getpass
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from batchfit.protection import file_functions, trackers
from batchfit.protection.overlay import Overlay, OverlaySpec
from batchfit.protection.patching import Patches, Scope, active_overlay, scope

_CACHE_VARIABLES = (
    "TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR PYTORCH_KERNEL_CACHE_PATH TRITON_CACHE_DIR "
    "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_XET_CACHE HF_ASSETS_CACHE"
)


def _start_thread(overlay: Overlay, original: Callable[..., None], thread: threading.Thread) -> None:
    """A thread that a trial starts is the trial's."""
    run = thread.run

    def run_guarded() -> None:
        del thread.run
        scope.this_thread = overlay
        run()

    thread.run = run_guarded
    original(thread)


@dataclass(frozen=True)
class _GuardedWhenUnpickled:
    spec: OverlaySpec

    def __reduce__(self) -> tuple[object, ...]:
        return guard_process, (self.spec,)


def _prepare_spawn(overlay: Overlay, original: Callable[..., dict[str, object]], *arguments: Any) -> dict[str, object]:
    """A spawned DataLoader worker unpickles this before it imports anything of the user's."""
    return original(*arguments) | {"batchfit": _GuardedWhenUnpickled(overlay.spec)}


PATCHES = Patches(
    {
        **file_functions.HANDLERS,
        **trackers.HANDLERS,
        "threading": {"Thread:start": _start_thread},
        "multiprocessing.spawn": {"get_preparation_data": _prepare_spawn},
    }
)
_for_life = contextlib.ExitStack()


def overlay_spec(folder: str, allowed: Sequence[str]) -> OverlaySpec:
    """For trials that this process starts. They see what it has written under an overlay of its own."""
    spec = OverlaySpec(folder, [*allowed, *_caches()], [tempfile.gettempdir(), "/dev/shm"])
    if (enclosing := active_overlay()) is None:
        return spec
    enclosing.locations.any_changed()
    inherited = {path: dict(names) for path, names in enclosing.locations.changes.items()}
    return OverlaySpec(folder, spec.allowed, spec.temporary_folders, inherited)


def _caches() -> list[str]:
    """Those that the real run would fill anyway."""
    home = os.path.expanduser("~")
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    found = [os.path.join(shared, name) for name in ("torch", "torch_extensions", "huggingface")]
    found.append(os.path.join(os.environ.get("TRITON_HOME", home), ".triton"))
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        found.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    if hub := sys.modules.get("torch.hub"):
        found.append(hub.get_dir())
    found += filter(None, map(os.environ.get, _CACHE_VARIABLES.split()))
    return [os.path.abspath(os.path.expanduser(path)) for path in found]


def install_patches() -> None:
    """For the life of the process. They do nothing until there is an overlay."""
    _for_life.enter_context(PATCHES.installed())


def guard_process(spec: OverlaySpec) -> Overlay:
    """For the life of the process, whose parent removes the folder."""
    install_patches()
    os.makedirs(spec.folder, 0o700, exist_ok=True)
    os.environ.update(trackers.ENVIRONMENT)
    sys.dont_write_bytecode = True
    Scope.whole_process = Overlay(spec)
    return Scope.whole_process


@contextlib.contextmanager
def guarded(allowed: Sequence[str]) -> Iterator[Overlay]:
    """This thread, and the threads and forks that it starts. Other threads go on as they were."""
    enclosing, folder = scope.this_thread, tempfile.mkdtemp(prefix="bf-")
    try:
        overlay = Overlay(overlay_spec(folder, allowed))
        with PATCHES.installed(), overlay.at_end:
            scope.this_thread = overlay
            try:
                yield overlay
            finally:
                scope.this_thread, overlay.has_ended = enclosing, True
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def allow(path: str) -> None:
    """For batchfit's own scratch folders."""
    if overlay := active_overlay():
        overlay.allow(path)

"""Start a new interpreter, and end a process with all that it started."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import psutil

from batchfit.protection.patching import unguarded

# Not multiprocessing: that would run the user's script again unless it has a main guard.
_BOOTSTRAP = "import json, sys; sys.path[:], files = json.loads(sys.argv[1]); from {module} import main; main(files)"
ENDING_SECONDS = 10  # for killed processes to go; a driver that hangs can keep one for good


class Child(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


def import_path() -> list[str]:
    return [*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[3])]


def start_interpreter(
    module: str, streams: Sequence[int | None], files: Sequence[int | str], variables: Mapping[str, str] | None = None
) -> Child:
    """Calls the module's ``main(files)``. ``streams`` are its standard input, output and error."""
    with unguarded():
        return subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP.format(module=module), json.dumps([import_path(), files])],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            env={**os.environ, **(variables or {}), "PYTHONFAULTHANDLER": "1"},
            pass_fds=[file for file in files if isinstance(file, int)],
            start_new_session=True,  # Ctrl-C reaches only the caller, which then ends the whole group
        )


def family_of(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_group(pid: int) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    for member in family_of(pid)[1:]:
        with contextlib.suppress(psutil.Error):
            member.kill()


def end_family(child: Child, is_keeper: bool = True) -> bool:
    """Returns once their memory is back, and whether all have gone. A keeper ends by itself after the last of them."""
    deadline = time.monotonic() + ENDING_SECONDS
    while child.poll() is None:
        kill_descendants(child.pid)
        if not (is_keeper and hasattr(os, "fork")) or time.monotonic() > deadline:
            with contextlib.suppress(psutil.Error):
                psutil.Process(child.pid).kill()
            break
        time.sleep(0.005)
    kill_group(child.pid)
    child.wait()
    return time.monotonic() < deadline

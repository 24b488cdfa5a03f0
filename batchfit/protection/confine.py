"""Put this process, and all that it starts, under the strongest protection that the kernel offers."""

import contextlib
import itertools
import json
import os
import select
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import NoReturn

from batchfit.core.records import Protection
from batchfit.protection import landlock, linux
from batchfit.protection.mounts import MountTree, enter_new_namespace
from batchfit.protection.spec import Confinement, GuardSpec, read_confinement, write_confinement

_MOUNTING_SECONDS = 20  # it takes milliseconds, unless some network mount is dead
_MOST_LINKED = 2000  # of the temporary folder's entries, which can be very many


def confine(spec: GuardSpec, working_folder: str, words: Sequence[str] = ()) -> None:
    """For a process with one thread. The first with this spec finds the level, and later ones take the same.

    ``words`` are those of its command, which may name the folders that it writes in.
    """
    _join_enclosing(spec)
    os.chdir(working_folder)
    level = Protection.PYTHON
    if sys.platform == "linux":
        level = _confine_on_linux(spec, words)
        if os.geteuid() and (spec.enclosing or level is Protection.REDIRECTED):
            linux.drop_capabilities()  # a user namespace grants them all, and read-only files would become writable
    os.chdir(working_folder)  # entering a namespace leads to its root
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = spec.compile_cache
    if level is not Protection.REDIRECTED:
        _move_temporary_folder(spec.temporary_folder, os.path.join(spec.folder, "tmp"))


def _confine_on_linux(spec: GuardSpec, words: Sequence[str]) -> Protection:
    with _one_at_a_time(spec.folder):
        if known := read_confinement(spec.folder):
            if known.level is Protection.REDIRECTED:
                _join(known.member)
            elif known.level is Protection.DENIED:
                landlock.deny_writes([spec.folder, *spec.writable])
            return known.level
        confinement = Confinement()
        if spec.strongest is Protection.REDIRECTED and (layers := _redirect_writes(spec, words)):
            confinement = Confinement(Protection.REDIRECTED, os.getpid(), layers)
        elif spec.strongest is not Protection.PYTHON:
            with contextlib.suppress(OSError):
                landlock.deny_writes([spec.folder, *spec.writable])
                confinement = Confinement(Protection.DENIED)
        write_confinement(spec.folder, confinement)
        return confinement.level


@contextlib.contextmanager
def _one_at_a_time(folder: str) -> Iterator[None]:
    import fcntl

    with open(os.path.join(folder, "lock"), "w") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _redirect_writes(spec: GuardSpec, words: Sequence[str]) -> dict[str, str] | None:
    """A child builds the namespace, since a process that fails halfway cannot leave it again."""
    answer, their_answer = os.pipe()
    their_wait, release = os.pipe()
    if (builder := os.fork()) == 0:
        os.close(release)
        _build_and_wait(spec, words, their_answer, their_wait)
    os.close(their_answer)
    os.close(their_wait)
    with open(answer, "rb") as reply, open(release, "wb"):
        waiting = select.poll()
        waiting.register(reply)
        if not waiting.poll(1000 * _MOUNTING_SECONDS):
            os.kill(builder, signal.SIGKILL)
            return None
        layers: dict[str, str] | None = json.loads(reply.readline() or "null")
        if layers:
            _join(builder)
    os.waitpid(builder, 0)
    return layers


def _build_and_wait(spec: GuardSpec, words: Sequence[str], answer: int, release: int) -> NoReturn:
    try:
        named = (path for word in words for path in (word, word.partition("=")[2]))
        folders = [".", os.path.expanduser("~"), spec.temporary_folder, *map(_nearest_folder, [*named, *spec.awaited])]
        enter_new_namespace()
        layers = MountTree(spec, folders).build()
        with open(answer, "w") as reply:
            print(json.dumps(layers), file=reply)
        os.read(release, 1)
    finally:
        os._exit(0)


def _nearest_folder(path: str) -> str:
    path = os.path.abspath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _join_enclosing(spec: GuardSpec) -> None:
    """A guarded caller's trials see what it has written, though they are forks of a template outside."""
    enclosing = read_confinement(spec.enclosing) if spec.enclosing else None
    if enclosing and enclosing.level is Protection.REDIRECTED:
        _join(enclosing.member)


def _join(member: int) -> None:
    for kind in ("user", "mnt"):
        with open(f"/proc/{member}/ns/{kind}", "rb") as namespace:
            if not os.path.samestat(os.fstat(namespace.fileno()), os.stat(f"/proc/self/ns/{kind}")):
                linux.enter_namespace(namespace.fileno())


def _move_temporary_folder(real: str, own: str) -> None:
    """Compilers must have one that they can write in. Links keep the user's files there in sight."""
    with contextlib.suppress(OSError):  # another rank has made it, or the system has no links
        os.mkdir(own)
        for entry in itertools.islice(os.scandir(real), _MOST_LINKED):
            os.symlink(entry.path, os.path.join(own, entry.name))
    os.environ["TMPDIR"] = tempfile.tempdir = own

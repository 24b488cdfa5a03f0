"""Run a command as a user who is not root: python -m tests.support.other_user FOLDER COMMAND...

Root becomes nobody, who is given the folder. Root's private folders above the interpreter and this checkout are made
passable in a mount namespace that only this command has.
"""

import os
import sys
from pathlib import Path

from batchfit.protection import linux

NOBODY = 65534


def make_passable(folder):
    real = os.open(folder, os.O_RDONLY)
    linux.mount("tmpfs", str(folder), "tmpfs", options="mode=755")
    for entry in os.scandir(real):
        if entry.is_symlink():
            (folder / entry.name).symlink_to(os.readlink(entry.name, dir_fd=real))
        else:
            (Path.mkdir if entry.is_dir() else Path.touch)(folder / entry.name)
            source = f"/proc/self/fd/{real}/{entry.name}"
            linux.mount(source, str(folder / entry.name), flags=linux.BIND | linux.RECURSIVE)


def become_nobody(own):
    for path in (own, *own.rglob("*")):
        os.lchown(path, NOBODY, NOBODY)
    linux.unshare(linux.NEW_MOUNTS)
    linux.mount(None, "/", flags=linux.RECURSIVE | linux.PRIVATE)
    for needed in (own.parent, Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]):
        for folder in reversed([needed, *needed.parents]):
            if not folder.stat().st_mode & 0o001:
                make_passable(folder)
    os.chdir(os.getcwd())
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


if __name__ == "__main__":
    if os.geteuid() == 0:
        become_nobody(Path(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])

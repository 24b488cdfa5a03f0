"""Renaming where protection has put a border that the real file system lacks."""

import errno
import os
import shutil
from collections.abc import Callable
from typing import Any

from batchfit.protection.view import View

# Across overlays, of a folder that the user has, onto a path that is mounted on its own, and under Landlock.
_AT_A_BORDER = (errno.EXDEV, errno.EBUSY, errno.EACCES)


def replace_or_copy(rename: Callable[..., None], source: Any, target: Any, **named: Any) -> None:
    try:
        rename(source, target, **named)
    except OSError as error:
        may_be_renamed = all(os.access(os.path.dirname(os.path.abspath(one)), os.W_OK) for one in (source, target))
        if error.errno not in _AT_A_BORDER or named or not may_be_renamed:
            raise
        move_by_copying(os.fsdecode(source), os.fsdecode(target))


def rename_in_view(_: View, original: Callable[..., None], src: Any, dst: Any, **named: Any) -> None:
    replace_or_copy(original, src, dst, **named)


def move_by_copying(source: str, target: str) -> None:
    """Through the guarded functions, which send each side where it belongs."""
    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.lexists(target):
            os.rmdir(target)  # as with renaming, only an empty folder gives way
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
        return
    if os.path.islink(target) or (os.path.islink(source) and os.path.exists(target)):
        os.unlink(target)
    shutil.copyfile(source, target, follow_symlinks=False)
    shutil.copystat(source, target, follow_symlinks=False)
    os.unlink(source)

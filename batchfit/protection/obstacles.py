"""Tell when it was the protection, and not the user's code, that made a trial fail."""

import errno
import os
import re
import shutil
from dataclasses import replace

from batchfit.core.records import Outcome, Protection
from batchfit.core.requests import Failure
from batchfit.core.units import MIB, format_bytes
from batchfit.protection.mounts import is_within
from batchfit.protection.view import View, status


def _any_of(*numbers: int) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(os.strerror(number)) for number in numbers))


_DISK_FULL = _any_of(errno.ENOSPC, errno.EDQUOT)
# A mount that could not be overlaid or was not there yet, another owner's folder, and a mount point that is removed.
_BEYOND_OVERLAYS = _any_of(errno.EROFS, errno.ELOOP, errno.EOVERFLOW, errno.EOPNOTSUPP, errno.EBUSY, errno.EXDEV)
_DENIED, _MISSING = _any_of(errno.EACCES, errno.EXDEV), _any_of(errno.ENOENT)
_QUOTED_OR_WORD = re.compile(r"['\"‘]([^'\"‘’\n]+)['\"’]|([^\s'\"‘’:,()\[\]]+)")
_LEAST_FREE_BYTES = MIB
_LAST_LINES = 40  # of what the trial printed; a denial long before its end was lived with


class BeyondOverlays(BaseException):
    """Has a guarded call made again at the next level. No handler on the way may take it for the user's error."""


def explained(failure: Failure, output: str, view: View) -> Failure:
    """``output`` is the end of what the trial printed."""
    if failure.outcome is not Outcome.ERROR:
        return failure
    text = told_by(failure, output)
    if _DISK_FULL.search(text) or shutil.disk_usage(view.spec.folder).free < _LEAST_FREE_BYTES:
        return Failure(Outcome.ERROR, out_of_space(view.spec.temporary_folder), bad_input=True)
    if failure.bad_input:
        return failure
    if path := stopped_write(text, view):
        message = (
            f"A write to {path} was stopped, and your files are as they were. It came from C code or another program, "
            "and this system does not let batchfit redirect those to its scratch copy. If every trial may really "
            f"write there, pass --allow-writes {_nearest_existing(path)} (allow_writes in Python). "
            f"The trial ended with {failure.message}"
        )
        return Failure(Outcome.ERROR, message, bad_input=True)
    if view.level is Protection.REDIRECTED and _BEYOND_OVERLAYS.search(text):
        remedy = (
            "This may be a limit of the scratch copy. BATCHFIT_PROTECTION=denied protects your files in another way."
        )
        return replace(failure, remedy=f"{failure.remedy} {remedy}".strip(), needs_other_protection=True)
    notes = [f"batchfit held back {note.what}. {note.remedy}" for note in view.notes() if note.remedy]
    return replace(failure, remedy="\n".join(filter(None, [failure.remedy, *notes[-2:]])))


def told_by(failure: Failure, output: str) -> str:
    return "\n".join([*output.splitlines()[-_LAST_LINES:], failure.traceback, failure.message])


def out_of_space(folder: str) -> str:
    return (
        f"A trial ran out of disk space. What it writes goes to a scratch copy in {folder}, on a disk of "
        f"{format_bytes(shutil.disk_usage(folder).total)}. Point TMPDIR at a folder with more room."
    )


def stopped_write(text: str, view: View) -> str | None:
    """The path, if an error is one that the real run would not get: a denial, or a folder that only Python sees."""
    if view.level is Protection.REDIRECTED:
        return None
    lines = text.splitlines()[::-1]
    only_in_scratch = [path for path, copy in view.changes() if copy and not status(path)]
    for line in filter(_MISSING.search, lines):
        is_from_python = re.search(r"\[Errno 2\] [^:]*: '", line)  # which does see it
        for path in () if is_from_python else _paths_in(line):
            if any(is_within(path, other) for other in only_in_scratch):
                return path
    denials = list(filter(_DENIED.search, lines)) if view.level is Protection.DENIED else []
    named = [path for line in denials for path in _paths_in(line)]
    if denials and not named:  # C code may not say, but the line that called it often does
        named = [path for line in lines if line.startswith("    ") for path in _paths_in(line, quoted_only=True)]
        named.append(os.path.join(os.getcwd(), "..."))
    return next((path for path in named[:1] if os.access(_nearest_existing(path), os.W_OK)), None)


def _paths_in(line: str, quoted_only: bool = False) -> list[str]:
    """Those in quotes, or else the last word before the reason that could be one."""
    found = _QUOTED_OR_WORD.findall(line)
    if quoted := [os.path.abspath(one) for one, _ in found if one]:
        return quoted[::-1]
    words = [word for _, word in found if "/" in word or re.search(r"\w\.\w", word) or os.path.lexists(word)]
    return (
        []
        if quoted_only
        else [os.path.abspath(word) for word in words[::-1] if not shutil.which(word) or os.path.isdir(word)]
    )


def _nearest_existing(path: str) -> str:
    while not status(path):
        path = os.path.dirname(path)
    return path

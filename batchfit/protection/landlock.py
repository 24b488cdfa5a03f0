"""Have Linux deny every write outside some paths, for this process and all that it starts. It needs no privilege."""

import contextlib
import os
import struct
from collections.abc import Iterable

from batchfit.protection import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _MOVE_ACROSS_FOLDERS, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_OR_CREATE = sum(1 << bit for bit in range(4, 13))
# Devices, shared memory, the names of threads, and the streams that ``/dev/stdout`` opens again.
_ALWAYS_WRITABLE = ("/dev", "/proc", "/sys", "/proc/self/fd/1", "/proc/self/fd/2")


def deny_writes(writable: Iterable[str]) -> None:
    """Raises OSError, and changes nothing, where there is no Landlock."""
    version = linux.system_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _REMOVE_OR_CREATE | (_MOVE_ACROSS_FOLDERS if version >= 2 else 0)
    handled = struct.pack("Q", on_folders)
    rules = linux.system_call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in (*_ALWAYS_WRITABLE, *writable):
            with contextlib.suppress(OSError):  # it is gone, or it is a pipe, which needs no rule
                _allow(rules, path, on_folders if os.path.isdir(path) else on_files)
        linux.forbid_new_privileges()
        linux.system_call(_RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        linux.system_call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)

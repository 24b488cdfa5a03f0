"""Programs that a trial starts. One that would change something beyond the protection in force does not run."""

import inspect
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

from batchfit.core.commands import REMOTE_STARTERS, flag_against_loading, is_python, program_name, simple_commands
from batchfit.core.records import Protection
from batchfit.protection.patching import Handlers, unguarded
from batchfit.protection.spec import BOOT
from batchfit.protection.view import View

Function = Callable[..., Any]

_ACTS_ELSEWHERE = {*REMOTE_STARTERS, "scp", "sftp", "scancel", "mail", "sendmail", "shutdown", "poweroff", "reboot"}
_STORE_CLIENTS = {"aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s5cmd", "rsync", "dvc", "gh"}
_COPYING, _ASKING = (
    {"cp", "copy", "sync", "rsync"},
    {"ls", "cat", "get", "list", "pull", "download", "describe", "status"},
)
_SENDS_DATA = re.compile(
    r"-[a-zA-Z]*[TdF].*|--(data|form|upload-file|json|post-|body-).*|(-X|--request=?|--method=)?(POST|PUT|PATCH|DELETE)"
)
# Where the kernel protects nothing, only these run: compilers, and programs that only print.
_WRITES_NOTHING_OF_THE_USERS = re.compile(
    r"(.*-)?(gcc|g\+\+|cc|c\+\+|clang(\+\+)?|ld|as)(-[\d.]+)?|cl|nvcc|hipcc|ptxas|cuobjdump|nvdisasm|ninja|ldconfig|ldd"
    r"|nvidia-smi|rocm-smi|rocminfo|amd-smi|uname|lscpu|sysctl|getconf|nproc|free|df|du|ps|which|where|whoami|hostname"
    r"|ls|cat|zcat|head|tail|wc|grep|file|echo|date|true|sleep|cd|pwd|ffprobe|openssl|objdump|nm"
)
_GIT_READS = {
    "rev-parse",
    "rev-list",
    "status",
    "log",
    "show",
    "diff",
    "describe",
    "ls-files",
    "cat-file",
    "--version",
    "version",
}
_GIT_READS_WITHOUT_NAMES = {"branch", "tag", "remote"}
_DOES_NOTHING = "import sys; sys.stdin.buffer.read() if sys.argv[1:] else None"


def acts_elsewhere(words: Sequence[str]) -> bool:
    name = program_name(words[0])
    plain = _without_flags(words)
    if name in ("curl", "wget"):
        return any(map(_SENDS_DATA.fullmatch, words[1:]))
    if name == "git":
        return "push" in plain
    if name in _STORE_CLIENTS and plain:
        if name == "rsync" or _COPYING.intersection(plain):
            # Options' values may follow the target, so any address but the source counts.
            addresses = [index for index, word in enumerate(plain) if re.match(r"[\w.@-]{2,}:", word)]
            return len(addresses) > 1 or any(
                index == len(plain) - 1 or not _is_source(plain, index) for index in addresses
            )
        return not _ASKING.intersection(plain)
    return name in _ACTS_ELSEWHERE


def _without_flags(words: Sequence[str]) -> list[str]:
    return [word for word in words[1:] if word == "-" or not word.startswith("-")]


def _is_source(plain: list[str], index: int) -> bool:
    return index == 0 or plain[index - 1] in _COPYING


def only_reads(words: Sequence[str]) -> bool:
    name = program_name(words[0])
    plain = _without_flags(words)
    if name == "git":
        is_listing = len(plain) == 1 and plain[0] in _GIT_READS_WITHOUT_NAMES
        return is_listing or bool(_GIT_READS.intersection(words)) or {"config", "--get"} <= set(words)
    if name == "curl":
        return not any(re.fullmatch(r"-[a-zA-Z]*[oO].*|--(output|remote-name).*", word) for word in words[1:])
    prints_result = name in ("ffmpeg", "sox", *_STORE_CLIENTS) and words[-1] in ("-", "pipe:", "pipe:1")
    return prints_result or bool(_WRITES_NOTHING_OF_THE_USERS.fullmatch(name))


def _is_guarded_python(words: Sequence[str], variables: Any) -> bool:
    """Whether it is an interpreter that will load the guard, once it is told to."""
    path = shutil.which(words[0]) or words[0]
    if not is_python(path) and os.path.isfile(path):
        with open(path, "rb") as script:
            first = script.readline(300)
        path = os.fsdecode(first[2:].split()[-1]) if re.match(rb"#!\s*\S", first) else ""
    elif flag_against_loading(words):
        return False
    is_ours = os.path.realpath(shutil.which(path) or path) == os.path.realpath(sys.executable)
    return is_ours or (is_python(path) and BOOT in variables.get("PYTHONPATH", ""))


def _may_run(view: View, words: Sequence[str], variables: Any) -> bool:
    commands, redirects = simple_commands(words)
    sees_only_python = view.level is Protection.PYTHON
    for command in (one for one in commands if program_name(one[0]).lower() not in view.spec.names):
        is_unknown = sees_only_python and not only_reads(command) and not _is_guarded_python(command, variables)
        if is_unknown or acts_elsewhere(command) or (sees_only_python and redirects):
            name = program_name(command[0])
            remedy = f"If the program needs it, and it may really run in every trial, pass --allow-writes {name}."
            view.note(f"the program {name}", remedy)
            return False
    return True


def _start_process(view: View, original: Function, *arguments: Any, **named: Any) -> None:
    bound = inspect.signature(original).bind(*arguments, **named)
    given = bound.arguments
    passed = [given["args"]] if isinstance(given["args"], (str, bytes, os.PathLike)) else list(given["args"])
    words = ["sh", "-c", os.fsdecode(passed[0])] if given.get("shell") else list(map(os.fsdecode, passed))
    variables = os.environ if given.get("env") is None else given["env"]
    if words and not _may_run(view, words, variables):
        drains = ["and read"] if given.get("stdin") == sys.modules["subprocess"].PIPE else []
        given |= {"args": [sys.executable, "-IS", "-c", _DOES_NOTHING, *drains], "shell": False, "executable": None}
    elif words and _needs_guard(words, variables):
        given["env"] = view.spec.booting("batchfit.protection.guard", variables)
    elif words and view.level is Protection.PYTHON:
        given["env"] = {**variables, "GIT_OPTIONAL_LOCKS": "0"}
    if isinstance(given.get("cwd"), (str, os.PathLike)):
        given["cwd"] = view.place(given["cwd"]).location or given["cwd"]
    with unguarded():
        original(*bound.args, **bound.kwargs)


def _needs_guard(words: Sequence[str], variables: Any) -> bool:
    is_compiler = any(f"{os.sep}torch{os.sep}" in word for word in words[1:2])
    if is_compiler or BOOT in variables.get("PYTHONPATH", ""):
        return False
    return any(_is_guarded_python(command, variables) for command in simple_commands(words)[0])


def _run_in_shell(view: View, original: Function, command: str | bytes) -> object:
    words = ["sh", "-c", os.fsdecode(command)]
    if not _may_run(view, words, os.environ):
        return 0
    if os.name == "posix" and _needs_guard(words, os.environ):
        added = view.spec.booting("batchfit.protection.guard", os.environ).items() - os.environ.items()
        command = f"export {shlex.join(f'{name}={value}' for name, value in added)}; {words[2]}"
    return original(command)


def _replace_process(view: View, original: Function, path: Any, arguments: Sequence[Any], *rest: Any) -> None:
    words = [os.fsdecode(path), *map(os.fsdecode, arguments[1:])]
    if not os.path.exists(words[0]) or _may_run(view, words, rest[0] if rest else os.environ):
        original(path, arguments, *rest)
    os._exit(0)


def _spawn(view: View, original: Function, path: Any, arguments: Sequence[Any], variables: Any, **named: Any) -> object:
    if not _may_run(view, [os.fsdecode(path), *map(os.fsdecode, arguments[1:])], variables or os.environ):
        path = sys.executable
        arguments = [sys.executable, "-IS", "-c", _DOES_NOTHING]
    return original(path, arguments, variables, **named)


HANDLERS: Handlers = {
    "subprocess": {"Popen:__init__": _start_process},
    "os": {"system": _run_in_shell, "execve?": _replace_process, "posix_spawnp?": _spawn},
}

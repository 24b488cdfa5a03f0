"""What the words of a command say about it."""

import os
import re
import shlex
from collections.abc import Sequence

SHELLS = re.compile(r"(ba|da|z|k|c|tc|fi|a)?sh|pwsh|powershell|cmd")
# They have a daemon, a scheduler or another machine start the program, outside the tree of our processes.
REMOTE_STARTERS = {
    *("docker", "docker-compose", "podman", "nerdctl", "lxc", "incus", "kubectl", "oc", "ssh", "pdsh"),
    *("srun", "sbatch", "qsub", "bsub", "sky", "modal", "sudo", "systemd-run", "tmux"),
}
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?", re.IGNORECASE)
_PREFIXES = {"env", "nohup", "setsid", "nice", "time", "timeout", "exec", "stdbuf", "command", "xargs"}
_PREFIX_ARGUMENT = re.compile(r"-.*|\w+=.*|[\d.]+[smh]?")


def program_name(word: str) -> str:
    return os.path.basename(word).removesuffix(".exe")


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(program_name(word)))


def flag_against_loading(words: Sequence[str]) -> str | None:
    """Of an interpreter's flags, one that makes it ignore PYTHONPATH or ``sitecustomize``."""
    for previous, word in zip(words, words[1:], strict=False):  # noqa: RUF007
        if previous in ("-W", "-X"):
            continue
        if re.match(r"-[bBdiOPqRsuvx]*[IES]", word):
            return word
        if not word.startswith("-") or re.match(r"-[bBdiOPqRsuvx]*[cm]", word):
            break
    return None


def simple_commands(words: Sequence[str]) -> tuple[list[list[str]], bool]:
    """The programs that it runs, behind ``env`` and its like or in ``sh -c``, and whether a shell writes to a file."""
    words = list(words)
    while words and (program_name(words[0]) in _PREFIXES or _PREFIX_ARGUMENT.fullmatch(words[0])):
        del words[0]
    if len(words) > 2 and SHELLS.fullmatch(program_name(words[0])) and re.fullmatch(r"-\w*c", words[1]):
        return _commands_in(words[2])
    return [words] if words else [], False


def _commands_in(script: str) -> tuple[list[list[str]], bool]:
    lexer = shlex.shlex(script.replace("\n", " ; ").replace("`", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:  # an open quote, which the shell will refuse too
        tokens = script.split()
    parts: list[list[str]] = [[]]
    redirects = False
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if re.fullmatch(r"[&<>|]*[<>][&|]?", previous):
            redirects |= ">" in previous and token != os.devnull and not token.isdigit()
        elif re.fullmatch(r"[;&|()]+", token):
            parts.append([])
        elif not re.fullmatch(r"[&<>|]+", token):
            parts[-1].append(token)
    found = [simple_commands(part) for part in parts]
    return [command for commands, _ in found for command in commands], redirects or any(one for _, one in found)

"""Remember the answer for a command, with all that it depends on."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from batchfit.core.errors import InputError
from batchfit.core.files import private_cache_folder, write_whole
from batchfit.core.redaction import is_secret_name
from batchfit.core.settings import Settings, allowed_paths
from batchfit.programs.command import Command
from batchfit.programs.device_state import device_state
from batchfit.programs.records import Inputs
from batchfit.programs.source_lines import Source
from batchfit.report.result import Result

_FORMAT = 2
_LARGEST_HASHED_BYTES = 256 * 1024  # a larger file is data, and counts by its size
_ALWAYS_READ = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTHONPATH")
# These change with every start of a job, and say nothing of its memory.
_OF_THE_JOB = re.compile(r"(SLURM|PBS|LSB|JOB|MASTER|TORCHELASTIC)_\w+|HOSTNAME|TMPDIR|CUDA_VISIBLE_DEVICES")


class RememberedAnswer:
    def __init__(self, command: Command, settings: Settings, *options: object) -> None:
        self._command = command
        self._settings = settings
        asked = [os.getcwd(), shutil.which(command.words[0]), command.words, *options]
        self._question = repr([*asked, replace(settings, progress=False)]).encode()

    def recall(self) -> Result | None:
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["format"] != _FORMAT or any(
                self._state(*name.split(" ", 1)) != was for name, was in stored["inputs"].items()
            ):
                return None
            result = Result.from_json(json.dumps(stored["result"]))
            now = device_state(result.device, result.plan.world_size)
            then = stored["device"]
            limit = self._settings.limit_bytes or then["free_bytes"]
            # Free memory is never the same twice, so half of the margin may be gone.
            needed = min(limit, then["free_bytes"]) - self._settings.margin / 2 * (result.budget_bytes or 0)
            return result if now and now.identity == then["identity"] and now.free_bytes >= needed else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def keep(self, result: Result, inputs: Inputs) -> str | None:
        """Returns why it could not be kept."""
        if (device := device_state(result.device, result.plan.world_size)) is None:
            return f"the free memory of {result.device} cannot be read without torch"
        try:
            states = {f"{kind} {name}": self._state(kind, name) for kind, name in self._dependencies(inputs, result)}
            stored = {
                "format": _FORMAT,
                "inputs": states,
                "device": asdict(device),
                "result": json.loads(result.to_json()),
            }
            self._file.touch(0o600)
            write_whole(self._file, json.dumps(stored))
        except (OSError, InputError) as error:
            return str(error)
        return None

    def _dependencies(self, inputs: Inputs, result: Result) -> Iterator[tuple[str, str]]:
        sources = [Source(file) for file in inputs.files if file.endswith(".py")]
        texts = {value for source in sources for value in source.constants() if isinstance(value, str)}
        words = {part for word in self._command.words for part in (word, word.partition("=")[2])}
        # Libraries written in C open files unseen, so whatever the command or the source names counts too.
        named = {os.path.abspath(text) for text in texts | words if text.strip("./") and _exists(text)}
        written = {*result.held_back_writes, *allowed_paths(self._settings.allow_writes)}
        for path in sorted({*inputs.files, *inputs.folders, *named}):
            if not _is_output(path, written) and not path.endswith((".pyc", "__pycache__")) and _exists(path):
                yield "path", path
        yield from (("packages", folder) for folder in inputs.libraries)
        read = {text for text in texts if re.fullmatch(r"[A-Z][A-Z\d_]+", text) and not _OF_THE_JOB.fullmatch(text)}
        read = {name for name in read if not is_secret_name(name)}  # no memory depends on those
        yield from (("variable", name) for name in sorted({*read, *_ALWAYS_READ}))

    def _state(self, kind: str, name: str) -> str | int | None:
        if kind == "variable":
            return self._digest(os.fsencode(os.environ[name])) if name in os.environ else None
        with contextlib.suppress(OSError):
            if kind == "packages":
                return self._digest(" ".join(sorted(one for one in os.listdir(name) if one.endswith("-info"))).encode())
            if os.path.isdir(name):
                return len(os.listdir(name))
            if (size := os.path.getsize(name)) > _LARGEST_HASHED_BYTES and not name.endswith(".py"):
                return size
            return self._digest(Path(name).read_bytes())
        return None

    def _digest(self, data: bytes) -> str:
        """Keyed, so that whoever gets hold of an answer cannot test guesses at a password against it."""
        return hashlib.blake2s(data, key=self._key).hexdigest()

    @cached_property
    def _key(self) -> bytes:
        file = private_cache_folder() / "key"
        if not file.exists():
            # Earlier versions left answers here that anyone could read.
            shutil.rmtree(file.with_name("programs"), ignore_errors=True)
            file.touch(0o600)
            write_whole(file, secrets.token_hex(16))
        return file.read_bytes()[: hashlib.blake2s.MAX_KEY_SIZE]

    @cached_property
    def _file(self) -> Path:
        return private_cache_folder() / f"answer-{self._digest(self._question)}.json"


def _is_output(path: str, written: set[str]) -> bool:
    """The real run changes these, and its repeat must not search again for that."""
    if written & {path, *map(str, Path(path).parents)}:
        return True
    return os.path.isdir(path) and any(os.path.dirname(other) == path for other in written)


def _exists(path: str) -> bool:
    return len(path) < 4096 and (os.path.isfile(path) or os.path.isdir(path))

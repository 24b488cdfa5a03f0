"""Under an overlay, the common libraries that open files from C are handed the paths of the scratch copy."""

import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from batchfit.protection.overlay import Overlay
from batchfit.protection.patching import Handler, Handlers
from batchfit.protection.view import status

Function = Callable[..., Any]
Locate = Callable[[Overlay, str], str]


def _to_read(overlay: Overlay, path: str) -> str:
    place = overlay.place(path)
    return path if place.location == place.path else overlay.for_library(place)


def _to_replace(overlay: Overlay, path: str) -> str:
    return overlay.for_writing(overlay.place(path), keep=False)


def _to_change(overlay: Overlay, path: str) -> str:
    return overlay.for_writing(overlay.place(path))


def _to_fill(overlay: Overlay, path: str) -> str:
    return overlay.for_writing_folder(overlay.place(path))


def _with_path(position: int, name: str, locate: Locate) -> Handler:
    """For a function that takes a path, or else an open file or an address."""

    def handler(overlay: Overlay, original: Function, *arguments: object, **named: Any) -> object:
        given = arguments[position] if position < len(arguments) else named.get(name)
        is_local = getattr(named.get("filesystem"), "type_name", "local") == "local"  # Arrow's
        if not isinstance(given, (str, bytes, os.PathLike)) or not is_local or "://" in os.fsdecode(given):
            return original(*arguments, **named)
        location = locate(overlay, os.fsdecode(given))
        if position < len(arguments):
            return original(*arguments[:position], location, *arguments[position + 1 :], **named)
        return original(*arguments, **named | {name: location})

    return handler


def _with_path_and_mode(position: int, name: str) -> Handler:
    """The mode follows the path, and is spelt as for ``open``."""

    def handler(overlay: Overlay, original: Function, *arguments: object, **named: Any) -> object:
        mode = str(arguments[position + 1] if position + 1 < len(arguments) else named.get("mode") or "r")
        locate = _to_read if mode in ("r", "rb") else _to_replace if mode in ("w", "wb") else _to_change
        return _with_path(position, name, locate)(overlay, original, *arguments, **named)

    return handler


def _open_lmdb(overlay: Overlay, original: Function, *arguments: object, **named: Any) -> object:
    if named.get("readonly"):  # even a reader writes to the lock file
        return _with_path(0, "path", _to_read)(overlay, original, *arguments, **named | {"lock": False})
    if not named.get("subdir", True):
        return _with_path(0, "path", _to_change)(overlay, original, *arguments, **named | {"lock": False})
    return _with_path(0, "path", _to_fill)(overlay, original, *arguments, **named)


def _read_image(overlay: Overlay, original: Function, *arguments: Any, **named: Any) -> object:
    """OpenCV raises nothing for a file that is missing."""
    path = arguments[0] if arguments else named.get("filename")
    if path and not status(overlay.place(path).location):
        return None
    return _with_path(0, "filename", _to_read)(overlay, original, *arguments, **named)


def _save_vocabulary(
    _: Overlay, original: Callable[..., list[str]], model: object, folder: str, *arguments: object, **named: object
) -> list[str]:
    """It chooses its own files' names, so they are written elsewhere and then copied."""
    with tempfile.TemporaryDirectory() as elsewhere:
        return [shutil.copy(file, folder) for file in original(model, elsewhere, *arguments, **named)]


_SAVE_AND_LOAD = {"save": _with_path(1, "f", _to_replace), "load": _with_path(0, "f", _to_read)}
HANDLERS: Handlers = {
    "torch": _SAVE_AND_LOAD,
    "torch.export": _SAVE_AND_LOAD,
    "torch.jit": {
        "load": _with_path(0, "f", _to_read),
        "ScriptModule:save": _with_path(1, "f", _to_replace),
        "RecursiveScriptModule:save": _with_path(1, "f", _to_replace),
    },
    "safetensors": {
        "serialize_file": _with_path(1, "filename", _to_replace),
        "safe_open": _with_path(0, "filename", _to_read),
    },
    "tokenizers": {
        "Tokenizer:save": _with_path(1, "path", _to_replace),
        "Tokenizer:from_file": _with_path(0, "path", _to_read),
    },
    "tokenizers.models": {"Model:save": _save_vocabulary},
    "pyarrow": {"memory_map|OSFile": _with_path_and_mode(0, "path")},
    "pyarrow.parquet": {
        "ParquetWriter:__init__": _with_path(1, "where", _to_replace),
        "ParquetFile:__init__": _with_path(1, "source", _to_read),
        "read_table": _with_path(0, "source", _to_read),
    },
    "pyarrow.feather": {
        "write_feather": _with_path(1, "dest", _to_replace),
        "read_table": _with_path(0, "source", _to_read),
    },
    "pyarrow.dataset": {"write_dataset": _with_path(1, "base_dir", _to_fill)},
    "h5py": {"File:__init__": _with_path_and_mode(1, "name")},
    "lmdb": {"open|Environment": _open_lmdb},
    "cv2": {"imwrite|VideoWriter": _with_path(0, "filename", _to_replace), "imread": _read_image},
}

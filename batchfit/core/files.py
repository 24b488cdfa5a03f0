"""Write output files so that nothing is lost: check first, and replace in one step."""

import contextlib
import os
from pathlib import Path

from batchfit.core.errors import InputError


def check_writable(path: str | os.PathLike[str] | None, argument: str) -> None:
    if path is None:
        return
    file = Path(path)
    if file.is_dir():
        raise InputError(f"{argument}: {file} is a folder.")
    if not file.parent.is_dir():
        raise InputError(f"{argument}: the folder {file.parent} does not exist.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"{argument}: {file} cannot be written.")


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    file = Path(path).resolve()
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        if Path(path).exists() and not Path(path).is_file():  # /dev/stdout, or a pipe
            Path(path).write_text(text, encoding="utf-8")
            return
        partial.write_text(text, encoding="utf-8")
        partial.replace(file)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()

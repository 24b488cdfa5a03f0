"""Hand over finished work, so that one way failing does not cost the others."""

import argparse
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from batchfit.core.errors import InputError
from batchfit.core.files import check_writable, write_whole


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before the work, whose result would otherwise be lost."""
    check_writable(arguments.json, "--json")
    check_writable(arguments.html, "--html")
    if arguments.json and arguments.html and Path(arguments.json).resolve() == Path(arguments.html).resolve():
        raise InputError(f"--json and --html both name {arguments.html}.")


def deliver(report: object, files: Mapping[str | None, Callable[[], str]]) -> None:
    """Writes each file that was asked for and prints the report. Raises afterwards if any of that failed."""
    failures = []
    for path, text in files.items():
        try:
            if path:
                write_whole(path, text() + "\n")
        except Exception as error:
            failures.append(str(error) if isinstance(error, InputError) else f"{path} cannot be written: {error!r}.")
    try:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(str(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except Exception as error:
        failures.append(f"The report cannot be printed: {error!r}.")
    if failures:
        raise InputError(" ".join(failures))

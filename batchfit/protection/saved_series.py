"""Bound the scratch space of a program that saves a checkpoint in every epoch."""

import contextlib
import os
import re
import time
from collections.abc import Iterator

from batchfit.core.units import MIB
from batchfit.protection.view import View, Written

_FREE_BYTES = 128 * MIB  # of a series, before any of it is touched
_KEPT_LATEST = 2  # another thread or rank may still be writing those
_SAME_SIZE_BYTES = 4096  # an archive holds its own name, whose length changes with the epoch
_PAUSE_FACTOR = 50  # so that looking takes 2% of the time at most
_LEAST_PAUSE_SECONDS = 0.1  # a step can take a millisecond


class SavedSeries:
    """Files whose names differ only in numbers, and whose sizes agree, become hard links to the first of them.

    A program that reads one back gets the same shapes, with an earlier epoch's values. If it fails after that, the
    trial is run again with every file kept.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._began_at = time.time()
        self._due_at = 0.0

    def merge_if_due(self) -> bool:
        """Whether any file has given way."""
        if time.monotonic() < self._due_at:
            return False
        started = time.thread_time()  # a look that only waited for a busy CPU must not put off the next
        series: dict[str, list[Written]] = {}
        for file in self._view.written_files():
            if file.status.st_size >= MIB and file.status.st_mtime >= self._began_at:
                series.setdefault(re.sub(r"\d+", "", file.path), []).append(file)
        self._due_at = time.monotonic() + max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (time.thread_time() - started))
        pairs = [pair for files in series.values() for pair in _to_merge(files)]
        for first, path in pairs:
            with contextlib.suppress(OSError):  # another rank has been quicker
                os.link(first, link := f"{path}.{os.getpid()}")
                os.replace(link, path)
        return bool(pairs)


def _to_merge(files: list[Written]) -> Iterator[tuple[str, str]]:
    if sum(file.status.st_size for file in files) <= _FREE_BYTES:
        return
    first, *later = sorted(files, key=lambda file: file.status.st_mtime_ns)
    for file in later[:-_KEPT_LATEST]:
        is_alike = abs(file.status.st_size - first.status.st_size) <= _SAME_SIZE_BYTES
        if is_alike and not os.path.samestat(file.status, first.status):
            yield first.path, file.path

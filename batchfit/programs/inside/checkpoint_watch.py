"""Keep a program's files as they stand after its first checkpoint. From its last, it would have no work left."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from batchfit.programs.checkpoints import Looks, holds_tensors, mid_run_archive, series_of
from batchfit.programs.inside.accesses import Accesses
from batchfit.programs.mailbox import Mailbox
from batchfit.protection.carrying import Entry, entries_of, pack
from batchfit.protection.patching import Patches
from batchfit.protection.view import View

_PAUSE_FACTOR = 50  # so that looking for what C code has saved takes 2% of the time at most
_QUICK_LOOK_SECONDS = 0.01  # a look follows every write, unless the program has made thousands of files
_MOST_ARCHIVES = 5  # names with random parts would make each checkpoint the first of its series


class CheckpointWatch:
    """Made at the first step's end. It packs the files whenever a new series appears where the program had looked."""

    def __init__(self, view: View, accesses: Accesses, has_other_ranks: bool, say_busy: Callable[[], None]) -> None:
        self._view = view
        self._accesses = accesses
        self._has_other_ranks = has_other_ranks
        self._say_busy = say_busy
        self._looks = Looks(accesses.journal)
        self._prepared = {entry.path: entry.status.st_mtime_ns for entry in entries_of(view)}
        self._series: set[str] = set()
        self._archives = 0
        self._has_packed_tensors = False
        self._packs_after_next_step = False
        self._writes = accesses.writes
        self._due_at = 0.0
        self._look_seconds = 0.0
        self._for_life = contextlib.ExitStack()
        self._for_life.enter_context(Patches(View, {"torch": {"save": self._on_save}}).installed())

    def after_step(self) -> None:
        if self._archives >= _MOST_ARCHIVES:
            return
        if self._packs_after_next_step:
            self._packs_after_next_step = not self._pack()
            return
        if not (new := self._new_files()):
            return
        self._series.update(series_of(entry.path) for entry in new)
        if self._has_packed_tensors:
            self._packs_after_next_step = True  # this step may be the last, which saves the final model
            return
        self._has_packed_tensors = any(map(holds_tensors, new))
        # Other ranks may still be saving their parts.
        self._packs_after_next_step = not self._pack() or self._has_other_ranks

    def _on_save(self, _: View, original: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        """It writes from C, unseen by the audit hook."""
        self._accesses.writes += 1
        return original(*arguments, **named)

    def _new_files(self) -> list[Entry]:
        has_written = self._accesses.writes != self._writes
        if time.monotonic() < self._due_at and not (has_written and self._look_seconds < _QUICK_LOOK_SECONDS):
            return []
        self._writes = self._accesses.writes
        started = time.thread_time()
        new = [
            entry
            for entry in entries_of(self._view)
            if self._prepared.get(entry.path) != entry.status.st_mtime_ns
            and series_of(entry.path) not in self._series
            and self._looks.would_find(entry)
        ]
        self._look_seconds = time.thread_time() - started
        self._due_at = time.monotonic() + _PAUSE_FACTOR * self._look_seconds
        return new

    def _pack(self) -> bool:
        """False if it is to be done again, as when another thread is still saving."""
        self._say_busy()
        self._archives += 1
        mailbox = Mailbox(self._view.spec.folder)
        archive = mid_run_archive(self._view.spec)
        partial = f"{archive}.{os.getpid()}"
        entries = entries_of(self._view)
        try:
            with open(partial, "wb") as file:
                pack(entries, file)
            os.replace(partial, archive)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
                mailbox.post("unpacked", str(error))
            return False
        mailbox.post("packed", frozenset(series_of(entry.path) for entry in entries))
        return self._sizes(entries) == self._sizes(entries_of(self._view))

    def _sizes(self, entries: list[Entry]) -> dict[str, int]:
        return {entry.path: entry.status.st_size for entry in entries if self._looks.would_find(entry)}

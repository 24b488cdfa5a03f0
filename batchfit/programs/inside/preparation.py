"""How long a program spends on its data before its first step."""

import time

_LONGEST_IMPORT_SECONDS = 1.0  # between two modules' imports; a longer pause is the program's own work


class Preparation:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.ended_at = 0.0
        self._imported_at = time.time()

    def note_import(self) -> None:
        now = time.time()
        if not self.ended_at and now - self._imported_at > _LONGEST_IMPORT_SECONDS:
            self.seconds += now - self._imported_at
        self._imported_at = now

    def end(self) -> None:
        if not self.ended_at:
            self.note_import()
            self.ended_at = time.time()

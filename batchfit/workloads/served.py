"""A trial's batches, in the shape of a loader, for trainers that run the loop themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from batchfit.workloads import loaders


class Finished(Exception):
    """Ends a trainer's run early, before the hooks in which people save and report."""


class Served:
    """Stands where the user's loader would, and answers for it. Its length is the real one where that is enough."""

    def __init__(self, batches: Callable[[], Iterator[Any]], loader: Any, least_length: int) -> None:
        self._batches, self._loader = batches, loader
        self._length = max(loaders.length_of(loader) or 0, least_length)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

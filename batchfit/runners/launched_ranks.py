"""Searches that run on every rank of a launched job, and must reach the same answer."""

from __future__ import annotations

import os
import pickle
import socket
import time
from datetime import timedelta
from typing import ClassVar, TypeVar

import torch.distributed as dist

from batchfit._compat.training import default_store
from batchfit.core import interrupts
from batchfit.core.errors import BatchFitError

Value = TypeVar("Value")
_SILENCE_SECONDS = 3600  # as long as a trial on another rank may compile


class LaunchedRanks:
    """The callers on all ranks. They talk through the job's store, which unlike a collective can be polled."""

    _searches: ClassVar[int] = 0
    _launcher_store: ClassVar[dist.Store | None] = None

    def __init__(self) -> None:
        self.backend: str | None = None
        if dist.is_initialized():
            store = default_store()
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            self.backend = str(dist.get_backend())
            self.backend = None if self.backend == "undefined" else self.backend
        else:
            if LaunchedRanks._launcher_store is None:
                LaunchedRanks._launcher_store = next(dist.rendezvous("env://"))[0]
            store = LaunchedRanks._launcher_store
            self.rank = int(os.environ["RANK"])
            self.size = int(os.environ["WORLD_SIZE"])
        LaunchedRanks._searches += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"batchfit/{restarts}/{LaunchedRanks._searches}", store)
        self._round = 0
        self._server: dist.TCPStore | None = None

    @staticmethod
    def world_size() -> int:
        """The ranks of the job that this process belongs to; 1 outside any."""
        if dist.is_available() and dist.is_initialized():
            return dist.get_world_size()
        return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. Raises if a rank has left the search instead."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        deadline = time.monotonic() + _SILENCE_SECONDS
        while not self._store.check(keys):
            if self._store.check(["left"]) and not self._store.check(keys):
                raise pickle.loads(self._store.get("left"))
            if time.monotonic() > deadline:
                raise BatchFitError(f"Rank {self.rank} heard nothing from the others; every rank must run the search.")
            with interrupts.allowed():
                time.sleep(0.02)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def raise_alarm(self) -> None:
        """Tell the others that the trial under way has failed here, so that none waits on a collective."""
        self._store.set(f"{self._round}/alarm", "")

    def alarmed(self) -> bool:
        return self._store.check([f"{self._round}/alarm"]) or self._store.check(["left"])

    def leave(self, error: BaseException) -> None:
        """Make the other ranks raise too, rather than wait."""
        shared = error if isinstance(error, BatchFitError) else BatchFitError(f"Rank {self.rank} failed: {error!r}")
        self._store.set("left", pickle.dumps(shared))  # type: ignore[arg-type]

    def finish(self) -> None:
        """Rank 0 may host the store, so it stays until the others have read their last message."""
        self._store.add("finished", 1)
        deadline = time.monotonic() + 30
        while self.rank == 0 and self._store.add("finished", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.02)

    def meeting_point(self) -> tuple[str, int]:
        """A store of their own for the workers."""
        address = ("", 0)
        if self.rank == 0:
            host = os.environ.get("MASTER_ADDR") or socket.gethostname()
            self._server = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=timedelta(minutes=5))
            address = host, self._server.port
        return self.gather(address)[0]

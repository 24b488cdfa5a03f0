"""The batches that a loader's workers have made ahead. A short trial leaves before its queues have filled."""

import contextlib
import shutil
from dataclasses import astuple, dataclass, replace

from torch.utils.data import DataLoader

from batchfit.core import host
from batchfit.core.records import Outcome
from batchfit.core.requests import Failure, TrialRequest
from batchfit.core.units import MIB, format_bytes
from batchfit.data import batches
from batchfit.report import messages

_WORKER_BYTES = 32 * MIB  # what a forked worker soon has to itself


@dataclass(frozen=True)
class Queued:
    shared_bytes: int = 0
    all_bytes: int = 0  # with pinned copies, the samples that are being collated, and the workers themselves
    workers: int = 0


class HostQueues:
    def __init__(self, request: TrialRequest, on_cpu: bool, sharers: int) -> None:
        self._request, self._on_cpu, self._by_loader = request, on_cpu, dict[object, Queued]()
        self._all_follow_size = True
        self.fill_together = False  # evaluation begins while training's queues are full
        self._rooms = {"the host": (host.available_bytes() - 2 * host.reserve_bytes()) // sharers}
        with contextlib.suppress(OSError):
            self._rooms["/dev/shm"] = shutil.disk_usage("/dev/shm").free // sharers

    def see(self, name: object, loader: object, batch: object, batch_size: int | None) -> None:
        """``batch`` is an ordinary one."""
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return
        self._all_follow_size &= batch_size == self._request.size
        counts = [batches.bytes_of([tensor]) for tensor in batches.tensors(batch) if tensor.is_cpu]
        waiting = loader.num_workers * (loader.prefetch_factor or 2) + 2  # with the one in use, and the one before
        if loader.pin_memory and not self._on_cpu:
            # Pinned blocks come in powers of two, and are kept. A batch is shared only until it is pinned.
            pinned = waiting * sum(1 << (count - 1).bit_length() for count in counts)
            queued = Queued(waiting * sum(counts), pinned + (2 * loader.num_workers + 1) * sum(counts))
        else:
            queued = Queued(waiting * sum(counts), (waiting + loader.num_workers) * sum(counts))
        queued = replace(
            queued, all_bytes=queued.all_bytes + loader.num_workers * _WORKER_BYTES, workers=loader.num_workers
        )
        self._by_loader[name] = max(queued, self._by_loader.get(name, queued), key=lambda one: one.all_bytes)

    def total(self) -> Queued:
        columns = zip(*map(astuple, [Queued(), *self._by_loader.values()]), strict=True)
        return Queued(*(sum(column) if self.fill_together else max(column) for column in columns))

    def size_limit(self) -> int | None:
        """None also where a loader has a size of its own. Then only ``failure`` can tell."""
        fixed = {"the host": self.total().workers * _WORKER_BYTES, "/dev/shm": 0}
        shares = [
            ((1 - self._request.margin) * room - fixed[place]) / max(1, queued - fixed[place])
            for place, room, queued in self._claims()
        ]
        return int(self._request.size * min(shares)) if shares and self._all_follow_size else None

    def failure(self) -> Failure | None:
        for place, room, queued in self._claims():
            if queued > room:
                figures = {"queued": format_bytes(queued), "room": format_bytes(max(0, room)), "place": place}
                return Failure(Outcome.HOST_OUT_OF_MEMORY, messages.QUEUES_DO_NOT_FIT.format(**figures))
        return None

    def _claims(self) -> list[tuple[str, int, int]]:
        total = self.total()
        claimed = {"the host": total.all_bytes, "/dev/shm": total.shared_bytes}
        return [(place, room, claimed[place]) for place, room in self._rooms.items() if claimed[place]]

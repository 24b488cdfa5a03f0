"""The process group that workers form for trials on several ranks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from batchfit.devices.base import Device

# The parents detect failures and hangs, and end the group, long before this.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Seat:
    rank: int
    world_size: int
    meeting_point: str | tuple[str, int]  # a file on this machine, or a TCP store
    generation: int  # each group meets under its own prefix
    backend: str | None = None


class Group:
    def __init__(self, seat: Seat, device: Device) -> None:
        self.size = seat.world_size
        self.warnings: list[str] = []
        if isinstance(seat.meeting_point, str):
            store: dist.Store = dist.FileStore(seat.meeting_point, -1)
        else:
            store = dist.TCPStore(*seat.meeting_point, timeout=_PATIENCE)
        os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size))
        if isinstance(seat.meeting_point, str) or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(seat.rank)

        def join(backend: str) -> None:
            prefixed = dist.PrefixStore(f"{seat.generation}/{backend}", store)
            dist.init_process_group(backend, store=prefixed, rank=seat.rank, world_size=self.size, timeout=_PATIENCE)
            # The communicator's buffers lie outside the allocator, and must exist before the budget is read.
            dist.all_reduce(torch.zeros(1, device=device.torch_device))

        backend = seat.backend or device.distributed_backend
        try:
            join(backend)
        except (RuntimeError, ValueError) as error:
            if seat.backend or backend == "gloo":
                raise
            self.warnings.append(
                f"{backend} could not start ({str(error).splitlines()[0][:200]}), so the ranks used gloo, and "
                f"{backend}'s own buffers were not measured."
            )
            if dist.is_initialized():
                dist.destroy_process_group()
            join("gloo")
        self._control: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def any_rank(self, vote: bool) -> bool:
        votes = torch.tensor([int(vote)], device="cpu")
        dist.all_reduce(votes, group=self._control)
        return bool(votes.item())

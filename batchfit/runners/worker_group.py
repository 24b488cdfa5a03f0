"""The process group that workers form for trials on several ranks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from batchfit.report import messages
from batchfit.report.text import first_line

# The parents detect failures and hangs, and end the group, long before this.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class GroupMember:
    rank: int
    world_size: int
    meeting_point: str | tuple[str, int]  # a file on this machine, or a TCP store
    generation: int  # each group meets under its own prefix
    backend: str | None = None


class WorkerGroup:
    def __init__(self, member: GroupMember, device: torch.device, usual_backend: str) -> None:
        self.size = member.world_size
        self.warnings: list[str] = []
        if isinstance(member.meeting_point, str):
            store: dist.Store = dist.FileStore(member.meeting_point, -1)
        else:
            store = dist.TCPStore(*member.meeting_point, timeout=_TIMEOUT)
        os.environ.update(RANK=str(member.rank), WORLD_SIZE=str(member.world_size))
        if isinstance(member.meeting_point, str) or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(member.rank)

        def join(backend: str) -> None:
            prefixed = dist.PrefixStore(f"{member.generation}/{backend}", store)
            dist.init_process_group(backend, store=prefixed, rank=member.rank, world_size=self.size, timeout=_TIMEOUT)
            # The communicator's buffers lie outside the allocator, and must exist before the budget is read.
            dist.all_reduce(torch.zeros(1, device=device))

        backend = member.backend or usual_backend
        try:
            join(backend)
        except (RuntimeError, ValueError) as error:
            if member.backend or backend == "gloo":
                raise
            self.warnings.append(messages.GLOO_INSTEAD.format(backend=backend, error=first_line(str(error))))
            if dist.is_initialized():
                dist.destroy_process_group()
            join("gloo")
        self._control = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def any_rank(self, vote: bool) -> bool:
        votes = torch.tensor([int(vote)], device="cpu")
        dist.all_reduce(votes, group=self._control)  # type: ignore[arg-type]
        return bool(votes.item())

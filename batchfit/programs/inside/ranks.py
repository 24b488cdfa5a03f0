"""Keep a program's ranks in step. Those that took different batches would wait for each other for ever."""

import os

import torch.distributed as dist

from batchfit.programs.mailbox import Mailbox
from batchfit.recording.loops import Pass


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if world_size() > 1 else int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


class Ranks:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._novelties: dict[int, int] = {}  # each process's count, as last read

    def agree(self, run: Pass, *choice: int) -> tuple[int, ...]:
        """On the next turn of that pass: the choice of the first rank to get there."""
        if world_size() == 1:
            return choice
        answer = self._mailbox.agree(f"{run.loop.name} {run.number} {run.index}", " ".join(map(str, map(int, choice))))
        return tuple(map(int, answer.split()))

    def exchange_news(self, own_count: int) -> bool:
        """Whether another rank has met something new since the last call."""
        if world_size() == 1:
            return False
        before = self._novelties
        if before.get(os.getpid()) != own_count:
            self._mailbox.post("novelties", own_count)
        self._novelties = self._mailbox.read("novelties")
        return any(count != before.get(pid) for pid, count in self._novelties.items() if pid != os.getpid())

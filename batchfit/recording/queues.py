"""The batches that a loader's workers have made ahead. A short trial leaves before its queues have filled."""

from dataclasses import dataclass, field
from typing import NamedTuple

HOST, SHARED_MEMORY = "the host", "/dev/shm"


class Queue(NamedTuple):
    workers: int
    prefetch_factor: int
    tensor_bytes: tuple[int, ...]  # of an ordinary batch
    is_pinned: bool


@dataclass
class Queues:
    room_bytes: dict[str, int] = field(default_factory=dict)  # of each place, for this rank, as the trial began
    by_loader: dict[object, Queue] = field(default_factory=dict)  # the fullest that was seen
    all_follow_size: bool = True

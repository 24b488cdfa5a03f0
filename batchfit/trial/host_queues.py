"""Note what a loader's workers will have made ahead, and the room that the host has for it."""

import contextlib
import shutil

from torch.utils.data import DataLoader

from batchfit.core import host
from batchfit.data import batches
from batchfit.recording.queues import HOST, SHARED_MEMORY, Queue
from batchfit.recording.recording import Recording


def note_room(recording: Recording, ranks_here: int) -> None:
    room = recording.queues.room_bytes
    room[HOST] = host.room_bytes() // ranks_here
    with contextlib.suppress(OSError):
        room[SHARED_MEMORY] = shutil.disk_usage(SHARED_MEMORY).free // ranks_here


def note_queue(recording: Recording, name: object, loader: object, batch: object, batch_size: int | None) -> None:
    """``batch`` is an ordinary one."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return
    queues = recording.queues
    queues.all_follow_size &= batch_size == recording.request.size
    counts = tuple(batches.bytes_of([tensor]) for tensor in batches.tensors(batch) if tensor.is_cpu)
    if name not in queues.by_loader or sum(counts) > sum(queues.by_loader[name].tensor_bytes):
        queues.by_loader[name] = Queue(loader.num_workers, loader.prefetch_factor or 2, counts, loader.pin_memory)

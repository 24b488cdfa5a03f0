"""What a run's loaders take of the host once their queues are full."""

from typing import NamedTuple

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.core.units import MIB, format_bytes
from batchfit.recording.queues import HOST, SHARED_MEMORY, Queue
from batchfit.recording.recording import Recording

_WORKER_BYTES = 32 * MIB  # what a forked worker soon has to itself


class Claim(NamedTuple):
    shared_bytes: int = 0
    batches_bytes: int = 0  # with pinned copies, and the samples that are being collated
    workers_bytes: int = 0

    @property
    def all_bytes(self) -> int:
        return self.batches_bytes + self.workers_bytes


def claims(recording: Recording) -> Claim:
    each = [_claim(queue, recording.device.is_host) for queue in recording.queues.by_loader.values()]
    columns = zip(Claim(), *each, strict=True)
    return Claim(*(sum(column) if recording.notes.evaluates_mid_epoch else max(column) for column in columns))


def overflow(recording: Recording) -> Failure | None:
    claim = claims(recording)
    queued = {HOST: claim.all_bytes, SHARED_MEMORY: claim.shared_bytes}
    for place, room in recording.queues.room_bytes.items():
        if queued[place] > max(0, room):
            return Failure(
                Outcome.HOST_OUT_OF_MEMORY,
                f"When full, the loader's queues would hold {format_bytes(queued[place])}, and {place} has room for "
                f"{format_bytes(max(0, room))}.",
            )
    return None


def size_limit(recording: Recording) -> int | None:
    """None also where a loader has a size of its own. Then only ``overflow`` can tell."""
    claim = claims(recording)
    request = recording.request
    parts = {HOST: (claim.workers_bytes, claim.batches_bytes), SHARED_MEMORY: (0, claim.shared_bytes)}
    shares = []
    for place, room in recording.queues.room_bytes.items():
        fixed, following = parts[place]
        if fixed or following:
            shares.append(((1 - request.margin) * room - fixed) / max(1, following))
    return int(request.size * min(shares)) if shares and recording.queues.all_follow_size else None


def _claim(queue: Queue, is_on_host: bool) -> Claim:
    batch = sum(queue.tensor_bytes)
    waiting = queue.workers * queue.prefetch_factor + 2  # with the one in use, and the one before
    if queue.is_pinned and not is_on_host:
        # Pinned blocks come in powers of two, and are kept. A batch is shared only until it is pinned.
        pinned = waiting * sum(1 << (count - 1).bit_length() for count in queue.tensor_bytes)
        held = pinned + (2 * queue.workers + 1) * batch
    else:
        held = (waiting + queue.workers) * batch
    return Claim(waiting * batch, held, queue.workers * _WORKER_BYTES)

"""What a trace is made of."""

from collections.abc import Iterable, Iterator

# (block, bytes) allocates; (block, 0) frees. A block is named by the position of the event that allocates it.
Event = tuple[int, int]
EARLIER_BLOCK = -1  # allocated before the trace began
FLUSH = -2  # not a block: here the allocator gave back its wholly free segments
# A name's high bits number its stream, as each stream has a cache of its own.
STREAM_SHIFT = 48
LAST_POSITION = (1 << STREAM_SHIFT) - 1


def position_of(block: int) -> int:
    return block & LAST_POSITION if block > 0 else block


def levels(events: Iterable[Event]) -> Iterator[int]:
    """After each event, the bytes that are alive of the blocks that these events make."""
    alive: dict[int, int] = {}
    total = 0
    for block, count in events:
        if count:
            alive[block] = count
            total += count
        else:
            total -= alive.pop(block, 0)
        yield total


def height(events: Iterable[Event]) -> int:
    return max(levels(events), default=0)


def stream_bits(block: int) -> int:
    return block - position_of(block)

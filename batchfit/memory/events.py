"""What a trace is made of."""

# (block, bytes) allocates; (block, 0) frees. A block is named by the position of the event that allocates it.
Event = tuple[int, int]
EARLIER_BLOCK = -1  # allocated before the trace began
FLUSH = -2  # not a block: here the allocator gave back its wholly free segments
# A name's high bits number its stream, as each stream has a cache of its own.
STREAM_SHIFT = 48
LAST_POSITION = (1 << STREAM_SHIFT) - 1


def position_of(block: int) -> int:
    return block & LAST_POSITION if block > 0 else block


def stream_bits(block: int) -> int:
    return block - position_of(block)

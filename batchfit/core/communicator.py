"""What NCCL keeps outside PyTorch's allocator, where trials cannot measure it."""

from batchfit.core.units import MIB

# Its buffers grow with the links that a card has, as the card's memory does.
_LEAST_BYTES, _SHARE = 512 * MIB, 0.02


def communicator_bytes(card_bytes: int) -> int:
    return max(_LEAST_BYTES, int(_SHARE * card_bytes))

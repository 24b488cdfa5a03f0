"""The traced device's memory: a block for each storage, served by the model of the allocator."""

from __future__ import annotations

import itertools

import torch

from batchfit._compat.dispatch import TensorBase, without_overrides
from batchfit.core.units import format_bytes
from batchfit.devices.cuda_trace import DEFAULT_RULES
from batchfit.memory.allocator import CachingAllocator
from batchfit.memory.events import STREAM_SHIFT, Event
from batchfit.report import estimates as prose

_ATTRIBUTE = "batchfit_block"
_is_meta = TensorBase.is_meta.__get__


class Block:
    """It hangs on its storage, and so is freed when the last view of that is."""

    __slots__ = ("count", "is_data", "memory", "most", "number", "values")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.count = 0
        self.number = -1
        self.values: torch.UntypedStorage | None = None  # on the host, where they are known
        self.is_data = False  # those values came from the host, so another batch may have others
        self.most: int | None = None  # a bound on values that are not known

    def __del__(self) -> None:
        self.memory.free(self)


def is_meta(tensor: torch.Tensor) -> bool:
    """The truth, which ``tensor.is_meta`` no longer tells."""
    with without_overrides():
        return bool(_is_meta(tensor))


def block_of(tensor: torch.Tensor) -> Block | None:
    """None unless the tensor is on the traced device."""
    with without_overrides():
        return getattr(tensor.untyped_storage(), _ATTRIBUTE, None) if _is_meta(tensor) else None


def block_of_storage(storage: torch.UntypedStorage) -> Block | None:
    return getattr(storage, _ATTRIBUTE, None)


class Memory:
    def __init__(self, capacity_bytes: int) -> None:
        self.allocator = CachingAllocator(capacity_bytes, DEFAULT_RULES)
        self.events: list[Event] = []
        self.tensor_bytes = self.peak_tensor_bytes = self.allocated_ever_bytes = 0
        self.most_bytes_in_step = self._bytes_before_step = 0  # allocated, whether or not they were freed again
        self.workspaces: dict[object, Block] = {}  # that libraries keep
        self.stream_number = 0  # of the current one
        self._live: dict[int, int] = {}
        self._numbers = itertools.count()
        # The collector frees at any moment, also within the allocator. So frees wait here for the next request.
        self._freed: list[int] = []
        self._sum: tuple[Block, int] | None = None

    def new_block(self, count: int) -> Block:
        block = Block(self)
        self.resize(block, count)
        return block

    def place(self, tensor: torch.Tensor, least_bytes: int = 0) -> Block:
        """Puts a new meta tensor on the device."""
        storage = tensor.untyped_storage()
        setattr(storage, _ATTRIBUTE, block := self.new_block(max(least_bytes, storage.nbytes())))
        return block

    def place_sum(self, tensor: torch.Tensor, first_term: Block) -> None:
        """Autograd adds gradients in place where nothing else holds the first, but never under a dispatch mode.

        So this sum takes over the first term's memory, if that is let go before anything else is allocated.
        """
        self.settle()
        setattr(tensor.untyped_storage(), _ATTRIBUTE, block := Block(self))
        block.count = first_term.count
        self._sum = block, first_term.number

    def resize(self, block: Block, count: int) -> None:
        self.settle()
        number = self._allocate(count) if count else -1
        self.free(block)
        block.number = number
        block.count = count

    def free(self, block: Block) -> None:
        if block.number >= 0:
            self._freed.append(block.number)

    def settle(self) -> None:
        if self._sum:
            block, first_term = self._sum
            self._sum = None
            if first_term in self._freed:
                self._freed.remove(first_term)
                block.number = first_term
            else:
                block.number = self._allocate(block.count)
        if self._freed:
            numbers = self._freed
            self._freed = []
            frees = [(number, 0) for number in numbers]
            self.tensor_bytes -= sum(map(self._live.pop, numbers))
            self.allocator.run(frees)
            self.events += frees

    def finish_step(self) -> None:
        self.most_bytes_in_step = max(self.most_bytes_in_step, self.allocated_ever_bytes - self._bytes_before_step)
        self._bytes_before_step = self.allocated_ever_bytes

    def start_anew(self) -> None:
        """As in a new process, but for the blocks that are still held."""
        self._sum = None
        self.workspaces.clear()
        self.settle()
        self.allocator = CachingAllocator(self.allocator.capacity_bytes, DEFAULT_RULES)
        self.allocator.run(self._live.items())
        self.events = []

    def _allocate(self, count: int) -> int:
        event = next(self._numbers) | self.stream_number << STREAM_SHIFT, count
        if not self.allocator.run((event,)):
            figures = map(format_bytes, (count, self.tensor_bytes, self.allocator.capacity_bytes))
            raise torch.OutOfMemoryError(prose.OUT_OF_MEMORY.format(*figures))
        self.events.append(event)
        self._live[event[0]] = count
        self.tensor_bytes += count
        self.allocated_ever_bytes += count
        self.peak_tensor_bytes = max(self.peak_tensor_bytes, self.tensor_bytes)
        return event[0]

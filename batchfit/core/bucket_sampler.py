"""The batch sampler that runs ``Buckets``."""

import math
import random
import sys
from collections.abc import Iterator, Sequence

from batchfit.core.errors import InputError
from batchfit.core.mixture import epoch_batches
from batchfit.core.settings import positive_int


class BucketSampler:
    def __init__(
        self,
        range_of_sample: Sequence[int],
        sizes: Sequence[int],
        seed: int | None,  # None keeps the data's order
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if rank is not None and world_size is None:
            raise InputError("rank needs world_size.")
        if world_size is not None:
            world_size = positive_int(world_size, "world_size")
            if rank not in range(world_size) and (rank, world_size) != (None, 1):
                raise InputError(f"With world_size={world_size}, rank must be 0 to {world_size - 1}, not {rank!r}.")
        self._members: list[list[int]] = [[] for _ in sizes]
        for key, number in enumerate(range_of_sample):
            self._members[number].append(key)
        self._sizes = sizes
        self._seed = seed
        self._rank = rank
        self._world_size = world_size
        self._epoch = 0

    @property
    def sampler(self) -> "BucketSampler":
        """Where Lightning and Accelerate look for ``set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """For a run that resumes. Otherwise each pass is the next epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        steps = sum(math.ceil(len(keys) / size) for keys, size in zip(self._members, self._sizes, strict=True))
        return math.ceil(steps / self._place()[1])

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a DataLoader with workers makes an iterator that it never reads.
        rank, world_size = self._place()
        epoch = self._epoch
        self._epoch = self._epoch + 1
        chance = None if self._seed is None else random.Random(f"{self._seed} {epoch}")
        found = epoch_batches(self._members, self._sizes, chance)
        for extra in range(-len(found) % world_size):
            fullest = max(range(len(found)), key=lambda number: len(found[number]))
            if half := len(keys := found[fullest]) // 2:
                found[fullest : fullest + 1] = keys[:half], keys[half:]
            else:  # none can be split, and a rank with a step fewer would hang the others
                found.append(found[extra])
        yield from found[rank::world_size]

    def _place(self) -> tuple[int, int]:
        """Asked late, as a trainer makes its process group after the loader."""
        if self._world_size is not None:
            return self._rank or 0, self._world_size
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1

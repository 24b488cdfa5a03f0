"""A trial's allocations, and other runs made from them: at another size, or longer and with other batches."""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

StepKind = Literal["setup", "ordinary", "worst", "validation"]
# (block, bytes) allocates; (block, 0) frees.
Event = tuple[int, int]
EARLIER_BLOCK = -1  # allocated before the recording began

_EPOCHS = 3
_OWN_SEGMENT_BYTES = 10 << 20  # leaving out a smaller block would change how others are packed
_ORDINARY_SPREAD = 0.1


@dataclass(frozen=True)
class Step:
    kind: StepKind
    events: list[Event]


# A step, and the sizes to scale it to. Fields vary apart from each other, so its allocations are split between two.
Scaled = tuple[Step, float, float]


@dataclass(frozen=True)
class Recording:
    """It ends with the trial's last step, while the model is still alive."""

    events: list[Event]
    starts: dict[int, StepKind]  # by the first event of each optimizer step and each validation batch
    size: int
    # Room that the real run has and this process lacks. Longer runs leave out weights of up to that size instead.
    missing_room_bytes: int = 0

    def is_whole(self) -> bool:
        """False if some steps allocated nothing, and so cannot be told apart."""
        kinds = [step.kind for step in self._steps]
        return "worst" in kinds and "ordinary" in kinds[kinds.index("worst") :]

    def at_size(self, size: int) -> list[Event]:
        """The same trial at another size."""
        return [(block, self._scaled(count, size)) for block, count in self.events]

    def tensor_limit(self, cap_bytes: int) -> int:
        """The size at which the tensors alone would fill the cap."""
        totals, limit = [0, 0], float(1 << 40)
        for block, count in self.events:
            totals[self._follows_size(self._bytes[block])] += count or -self._bytes[block]
            if totals[True]:
                limit = min(limit, (cap_bytes - totals[False]) * self.size / totals[True])
        return int(limit)

    def steady_run(self, size: int, steps: int) -> list[Event]:
        """The first steps, then the same ordinary one again and again."""
        return list(
            self._spliced([(step, size, size) for step in [*self._opening, *self._later("ordinary")[:1] * steps]])
        )

    def longer_run(self, size: int, last_batch: int, shapes_vary: bool, seed: int) -> list[Event]:
        """A few epochs, each of ordinary steps, the worst ones, a short last batch and validation."""
        chance = random.Random(seed)
        ordinary = self._later("ordinary")

        def varied(step: Step) -> Scaled:
            one, other = (size * (1 - shapes_vary * _ORDINARY_SPREAD * chance.random() ** 2) for _ in range(2))
            return step, one, other

        def some_ordinary(least: int) -> list[Scaled]:
            return [varied(chance.choice(ordinary)) for _ in range(chance.randint(least, 2))]

        # The first batch's shape decides where the optimizer's state lies for the rest of the run.
        order = list(map(varied, self._opening))
        for _ in range(_EPOCHS):
            order += some_ordinary(0)
            for step in self._later("worst"):
                order += [(step, size, size), *some_ordinary(0)]
            order.append((chance.choice(ordinary), last_batch, last_batch))
            order += [*((step, size, size) for step in self._later("validation")), *some_ordinary(1)]
        return list(self._spliced(order))

    @cached_property
    def left_out_bytes(self) -> int:
        return sum(self._bytes[block] for block in self._left_out)

    @cached_property
    def _left_out(self) -> set[int]:
        room, blocks = self.missing_room_bytes, set()
        for block, count in self._steps[0].events:
            if _OWN_SEGMENT_BYTES <= count <= room and block not in self._freed:
                room -= count
                blocks.add(block)
        return blocks

    @cached_property
    def _opening(self) -> list[Step]:
        """The steps before the worst one allocate the weights and the optimizer's state, so they come once."""
        return self._steps[: [step.kind for step in self._steps].index("worst")]

    def _later(self, kind: StepKind) -> list[Step]:
        return [step for step in self._steps[len(self._opening) :] if step.kind == kind]

    def _spliced(self, order: list[Scaled]) -> Iterator[Event]:
        """Steps in a new order. Where one freed what its predecessor left, it frees what its new predecessor left."""
        left: dict[int, deque[tuple[int, int]]] = defaultdict(deque)  # (block, step count) by size; 0 for batch data
        new_block = training_steps = 0
        for position, (step, *sizes) in enumerate(order):
            live: dict[int, int] = {}
            for block, count in step.events:
                if block in self._left_out:
                    continue
                if count:
                    new_block += 1
                    yield new_block, self._scaled(count, sizes[count.bit_count() % 2])
                    if position >= len(self._opening) or block in self._freed:  # weights and optimizer state stay
                        live[block] = new_block
                elif block in live:
                    yield live.pop(block), 0
                elif waiting := left[self._role(block)]:
                    yield waiting.popleft()[0], 0
            training_steps += step.kind != "validation"
            for waiting in left.values():
                while waiting and waiting[0][1] < training_steps - 1:
                    yield waiting.popleft()[0], 0
            for block, renamed in live.items():
                left[self._role(block)].append((renamed, training_steps))

    def _role(self, block: int) -> int:
        return 0 if self._follows_size(self._bytes[block]) else self._bytes[block]

    def _scaled(self, count: int, size: float) -> int:
        return max(1, int(count * size / self.size)) if count and self._follows_size(count) else count

    def _follows_size(self, count: int) -> bool:
        return count % self.size == 0 and count not in self._weight_sizes

    @cached_property
    def _bytes(self) -> dict[int, int]:
        return {EARLIER_BLOCK: 0} | {block: count for block, count in self.events if count}

    @cached_property
    def _freed(self) -> set[int]:
        return {block for block, count in self.events if not count}

    @cached_property
    def _weight_sizes(self) -> set[int]:
        """Gradients, optimizer state and autocast's copies have the weights' sizes, or half of them."""
        kept = [count for step in self._steps[:2] for block, count in step.events if block not in self._freed]
        return {count // part for count in kept for part in (1, 2)}

    @cached_property
    def _steps(self) -> list[Step]:
        steps = [Step("setup", [])]
        for position, event in enumerate(self.events):
            if position in self.starts:
                steps.append(Step(self.starts[position], []))
            steps[-1].events.append(event)
        return steps

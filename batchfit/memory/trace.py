"""A trial's allocations, step by step, and the same steps at other sizes and in other orders."""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from batchfit.memory.allocator import LARGEST_SMALL_BLOCK
from batchfit.memory.batch_shapes import Batch, BatchShapes
from batchfit.memory.events import EARLIER_BLOCK, FLUSH, LAST_POSITION, Event, height, levels, position_of, stream_bits
from batchfit.memory.scaling import Scaling
from batchfit.memory.sizes import tensor_limit

# A "micro-batch" is a step's second or later one. A "rare" step came much later, and counts as a worst one.
# "final" is what follows the run's last step, such as a test.
StepKind = Literal["setup", "ordinary", "worst", "evaluation", "micro-batch", "left out", "rare", "final"]
# By the first event after each batch was taken: its samples, and its fields' lengths along each axis.
BatchExtents = dict[int, tuple[int, dict[tuple[str, int], int]]]
_PLACES_OF_CHANGE = 5  # steps after the opening, before one of which a late change comes, in the cache as it is then
_TINY_BYTES, _MOST_IN_TINY_BLOCKS = 16 << 10, 2 << 20
_HEAVIEST_BATCH = 1.1  # times the worst one; a step that weighs more has other work in it
_LEAST_TUNED_BYTES = 10 << 20  # a smaller tensor gets no segment of its own


class NotTracedError(Exception):
    """Says why a trial has no trace that can be replayed."""


@dataclass(frozen=True, eq=False)
class TracedStep:
    kind: StepKind
    parts: list[list[Event]]  # one for each micro-batch
    is_rare: bool = False  # its weight is its own doing, so it is no guide to other batches

    @cached_property
    def allocations(self) -> list[Event]:
        return [event for part in self.parts for event in part if event[1]]

    @cached_property
    def height(self) -> int:
        """The most bytes of its own blocks that are alive at once."""
        return height(itertools.chain(*self.parts))

    @cached_property
    def is_repeatable(self) -> bool:
        """It frees as many blocks as it makes. A pass's first step does not, as no batch came before it."""
        return sum(block != FLUSH for part in self.parts for block, _ in part) >= 2 * len(self.allocations)


class LateChange(NamedTuple):
    """What the steps that a trace leaves out have done to all later ones."""

    lasting: tuple[int, ...] = ()  # the bytes of blocks that came to stay, such as a memory bank or a model's copy
    growth: float = 1.0  # of every step
    has_new_step: bool = False  # the late step has more work in it, and so have all that follow, as after unfreezing
    fixed_counts: frozenset[int] = frozenset()  # the bytes of blocks that a trial of another size has made too
    buffer_counts: frozenset[int] = frozenset()  # the bytes of reductions' buffers

    @property
    def full_buffers(self) -> frozenset[int]:
        """Those that have stopped growing with the batch."""
        return self.buffer_counts & self.fixed_counts


NO_CHANGE = LateChange()


class _Role(NamedTuple):
    """Blocks of one role stand in for each other in another step."""

    fixed_bytes: int  # 0 for all that follows the batch
    is_evaluations: bool
    stream: int


class RareWork(NamedTuple):
    """The sizes of a rare step: of what only it allocates, and of what its batch takes in any step."""

    own: float
    usual: float


# A step, and what to scale each of its parts to: a batch, where the step's scaling is known. Otherwise sizes, one for
# each field whose length varies on its own.
Scaled = tuple[TracedStep, Sequence[Batch | Sequence[float]]]


@dataclass(frozen=True)
class Trace:
    """It ends with the trial's last step, while the model is still alive."""

    events: list[Event]
    starts: dict[int, StepKind]  # by the first event of each
    size: int
    change: LateChange = NO_CHANGE
    scalings: dict[bool, Scaling] = field(default_factory=dict)  # by whether it is evaluation's
    _roles: dict[int, _Role] = field(default_factory=dict, init=False)

    def learn_scaling(self, shapes: BatchShapes, extents: BatchExtents, evaluates: bool) -> None:
        """Nothing is learned unless every batch of that loop shows its lengths."""
        positions = sorted(extents)
        parts = []
        for step in self._of_same_loop("evaluation" if evaluates else "worst") if extents else ():
            for part in step.parts:
                first_block = next((position_of(block) for block, count in part if count), -1)
                taken = bisect_right(positions, first_block)
                if not taken or (batch := shapes.read(*extents[positions[taken - 1]])) is None:
                    return
                parts.append((part, batch))
        if parts and (scaling := Scaling(parts, self._weight_sizes)).is_sound:
            self.scalings[evaluates] = scaling

    def without_tiny_blocks(self) -> "Trace":
        """Biases' gradients and the like are a third of all requests, and together take less than one segment."""
        weights = {block for step in self.opening for block, _ in step.allocations} - self._freed
        counts = {count for count in self._bytes.values() if 0 < count <= _TINY_BYTES}
        counts -= self._batch_sizes | self._unrepeated_sizes
        tiny = {block for block, count in self.events if count in counts} - weights
        if height(event for event in self.events if event[0] in tiny) > _MOST_IN_TINY_BLOCKS:
            return self
        kept_before = list(itertools.accumulate((block not in tiny for block, _ in self.events), initial=0))
        starts = {kept_before[at]: kind for at, kind in self.starts.items() if at < len(self.events)}
        events = [event for event in self.events if event[0] not in tiny]
        if len(starts) < sum(at < len(self.events) for at in self.starts) or len(events) in starts:
            return self  # some step has nothing else
        return Trace(events, starts, self.size, self.change)

    def is_whole(self) -> bool:
        """False if some steps allocated nothing, and so cannot be told apart."""
        kinds = [step.kind for step in self._steps]
        return "worst" in kinds and "ordinary" in kinds[kinds.index("worst") :]

    @cached_property
    def opening(self) -> list[TracedStep]:
        """The steps before the worst one allocate the weights and the optimizer's state, so they come once."""
        return self._steps[: [step.kind for step in self._steps].index("worst")]

    @cached_property
    def sanity_check(self) -> list[TracedStep]:
        """The steps of an evaluation that comes before any training."""
        return list(itertools.takewhile(lambda step: step.kind == "evaluation", self._steps[1:]))

    def later(self, kind: StepKind) -> list[TracedStep]:
        return [step for step in self._steps[len(self.opening) :] if step.kind == kind]

    def bulk(self, step: TracedStep) -> float:
        """The weight of the step's heaviest batch."""
        return max(self.weights(step), default=0.0)

    def weights(self, step: TracedStep) -> list[float]:
        """What each batch allocated, as a share of the most in training, or in evaluation. Empty if unknown."""
        return self._weights[step]

    def lightest(self, kind: StepKind) -> float:
        return min((weight for step in self._of_same_loop(kind) for weight in self.weights(step)), default=1.0)

    def at_size(self, size: int) -> list[Event]:
        """The same trial at another size."""
        scaled = {count: self._scaled(count, size) for count in self._batch_sizes}
        return [(block, scaled.get(count, count)) for block, count in self.events]

    def tensor_limit(self, cap_bytes: int) -> int:
        return tensor_limit(self.events, self._batch_sizes, self.size, cap_bytes)

    def steady_run(self, size: int, repeats: int) -> Iterator[Event]:
        """The first steps, then the same ordinary one again and again."""
        steps = [*self.opening, *self.later("ordinary")[:1] * repeats]
        return self.spliced([(step, [[size]] * len(step.parts)) for step in steps])

    def with_tuning_step(self, size: int, short_size: int) -> Iterator[Event]:
        """The first steps, then a short batch that is compiled anew.

        Inductor tunes a new kernel on a copy of what it overwrites, where that stays under the run's peak so far.
        """
        usual = self.later("ordinary")[0]
        *earlier, part = usual.parts
        largest = max((count for _, count in part if count in self._batch_sizes), default=0)
        if largest and (usual.height + largest) * short_size <= usual.height * size:
            alive = list(levels(part))
            peak = alive.index(max(alive)) + 1
            part = [*part[:peak], (LAST_POSITION, largest), (LAST_POSITION, 0), *part[peak:]]
        order: list[Scaled] = [(step, [[size]] * len(step.parts)) for step in (*self.opening, usual)]
        order.append((TracedStep("ordinary", [*earlier, part]), [*[[size]] * len(earlier), [short_size]]))
        return self.spliced(order)

    def spliced(
        self,
        order: list[Scaled],
        seed: int = 0,
        moves_first: bool = False,
        has_few_shapes: bool = False,
        changes_at: Sequence[int] = (),
    ) -> Iterator[Event]:
        """Steps in a new order. Where one freed what its predecessor left, it frees what its new predecessor left.

        What comes to stay is shared out before the steps ``changes_at``, or else comes all at once, and early.
        """
        changes_at = changes_at or [len(self.opening) + seed % _PLACES_OF_CHANGE]
        lasting = {at: self.change.lasting[turn :: len(changes_at)] for turn, at in enumerate(changes_at)}
        # Which field an allocation follows is unknown, so the seed guesses.
        fields = {count: hash((self._family(count), seed)) for count in self._batch_sizes}
        left: dict[_Role, deque[tuple[int, int]]] = defaultdict(deque)  # (block, step count)
        new_block = 0
        training_steps = 0
        freed = self._freed
        is_tuned = has_few_shapes and self._has_flushes
        tuned_for = set[object]()
        for position, (step, part_sizes) in enumerate(order):
            is_opening = position < len(self.opening)
            evaluates = step.kind == "evaluation"
            for count in lasting.get(position, ()):
                new_block += 1
                yield new_block, count
            if not is_opening and evaluates != (order[position - 1][0].kind == "evaluation"):
                for role, waiting in left.items():
                    while role.is_evaluations != evaluates and len(waiting) > self._held_across[role]:
                        yield waiting.popleft()[0], 0
            live: dict[int, int] = {}
            for part, sizes in zip(step.parts, part_sizes, strict=True):
                if isinstance(sizes, Batch):
                    part = self.scalings[evaluates].scaled(part, sizes, seed)
                    scaled = {}
                elif isinstance(sizes, RareWork):
                    usual = self._usual_sizes
                    scaled = {n: self._scaled(n, sizes.usual if n in usual else sizes.own) for n in self._batch_sizes}
                else:
                    scaled = {count: self._scaled(count, sizes[guess % len(sizes)]) for count, guess in fields.items()}
                # cudnn.benchmark empties the cache at each convolution of a new shape, such as the short last batch's.
                flushes = is_tuned and not is_opening and (evaluates, *sizes) not in tuned_for
                tuned_for.add((evaluates, *sizes))
                for block, count in self._moving_first(part) if moves_first else part:
                    if count:
                        if flushes and count in self._batch_sizes and count >= _LEAST_TUNED_BYTES:
                            yield FLUSH, 0
                        new_block += 1
                        name = new_block + stream_bits(block) if block > LAST_POSITION else new_block
                        if not is_opening or block in freed:  # weights and optimizer state stay
                            live[block] = name
                        yield name, scaled.get(count, count)
                    elif block in live:
                        yield live.pop(block), 0
                    elif block == FLUSH:  # cuDNN's, at the first sight of a shape
                        if is_opening:
                            yield FLUSH, 0
                    elif waiting := left[self._role(block)]:
                        yield waiting.popleft()[0], 0
            training_steps += step.kind != "evaluation"
            for waiting in left.values():
                while waiting and waiting[0][1] < training_steps - 1:
                    yield waiting.popleft()[0], 0
            for block, renamed in live.items():
                left[self._role(block)].append((renamed, training_steps))

    def _moving_first(self, part: list[Event]) -> list[Event]:
        """The part in a loop that moves its batch to the device before ``zero_grad``, not after."""
        frees = list(itertools.takewhile(lambda event: not event[1], part))
        if not frees:
            return self._dropping_first(part)
        old_batch = [event for event in frees if not self._role(event[0]).fixed_bytes]
        gradients = [event for event in frees if self._role(event[0]).fixed_bytes]
        moved = len(frees) + len(old_batch)
        return [*old_batch, *part[len(frees) : moved], *gradients, *part[moved:]]

    def _dropping_first(self, part: list[Event]) -> list[Event]:
        """The part in a loop that lets go of the last batch before it moves the next, not after."""
        moved = list(itertools.takewhile(lambda event: event[1], part))
        frees = part[len(moved) : 2 * len(moved)]
        is_old_batch = all(not count and position_of(block) < position_of(moved[0][0]) for block, count in frees)
        return [*frees, *moved, *part[2 * len(moved) :]] if is_old_batch else part

    @cached_property
    def _held_across(self) -> Counter[_Role]:
        """What training still holds when evaluation begins, and the reverse. Lightning frees the gradients first."""
        evaluations = self.later("evaluation")
        found = Counter[_Role]()
        held: set[int] = set()
        for position, step in enumerate(self._steps):
            if step is evaluations[0]:
                found.update(role for role in map(self._role, held) if not role.is_evaluations)
            held |= {block for block, _ in step.allocations if position >= len(self.opening) or block in self._freed}
            held -= {block for part in step.parts for block, count in part if not count}
            if step is evaluations[-1]:
                found.update(role for role in map(self._role, held) if role.is_evaluations)
        return found

    def _of_same_loop(self, kind: StepKind) -> list[TracedStep]:
        kinds = ("evaluation",) if kind == "evaluation" else ("ordinary", "worst")
        return [step for step in self._steps if step.kind in kinds and not step.is_rare]

    @cached_property
    def _weights(self) -> dict[TracedStep, list[float]]:
        """By the sum or the largest block, whichever is more, so that a batch scaled up never outgrows the worst."""
        weights: dict[TracedStep, list[float]] = {step: [] for step in self._steps}
        telling = self._batch_sizes - self._most_bytes.keys()
        for steps in (self._of_same_loop("worst"), self._of_same_loop("evaluation")):
            counts = {s: [[n for _, n in part if n in telling] for part in s.parts] for s in steps}
            # A first step can have other work in it, such as an evaluation at step 0.
            guides = [step for step in steps if step.kind == "evaluation" or step not in self.opening]
            filled = [part for step in guides for part in counts[step] if part]
            total = max(map(sum, filled), default=1)
            largest = max(map(max, filled), default=1)
            for step, parts in counts.items():
                own = [max(sum(part) / total, max(part, default=0) / largest) for part in parts]
                # No block of a short batch is scaled, so any weight will do for it.
                is_known = any(own) and max(own) <= _HEAVIEST_BATCH
                weights[step] = [weight or max(own) for weight in own] if is_known else []
        return weights

    def _family(self, count: int) -> int:
        """Tensors of one length mostly differ by powers of two: in their widths and their dtypes."""
        per_sample = count // self.size if count % self.size == 0 else count
        return per_sample // (per_sample & -per_sample)

    def _role(self, block: int) -> _Role:
        if block not in self._roles:
            count = self._bytes[block]
            fixed_bytes = 0 if count in self._batch_sizes or count in self._unrepeated_sizes else count
            self._roles[block] = _Role(fixed_bytes, block in self._evaluations_blocks, stream_bits(block))
        return self._roles[block]

    @cached_property
    def _evaluations_blocks(self) -> set[int]:
        return {block for step in self._steps if step.kind == "evaluation" for block, _ in step.allocations}

    def _scaled(self, count: int, size: float) -> int:
        if count not in self._batch_sizes:
            return count
        scaled = max(1, int(count * size / self.size))
        return min(scaled, self._most_bytes.get(count, scaled))

    @cached_property
    def _most_bytes(self) -> dict[int, int]:
        """Of the blocks that follow the batch only so far."""
        most = max(self.change.full_buffers, default=0)
        return {count: most for count in self.change.buffer_counts if count <= most}

    @cached_property
    def _batch_sizes(self) -> set[int]:
        """Byte counts that follow the batch: its size divides them or, as when packed, they change between steps."""
        found = {count for count in self._bytes.values() if count and count % self.size == 0}
        in_training = self._passing_sizes([*self.later("worst"), *self.later("ordinary")])
        for counts in (in_training, self._passing_sizes(self.later("evaluation"))):
            found |= set.union(*counts) - set.intersection(*counts)
        # cuDNN's workspaces have a fixed part, so the size does not divide them. But another size has other ones.
        fixed = self.change.fixed_counts | self.change.buffer_counts
        if self.change.fixed_counts:
            found |= {count for count in set.intersection(*in_training) - fixed if count > LARGEST_SMALL_BLOCK}
        # A usual step's block can match another size's by chance, with a batch of another length.
        return found - self._weight_sizes - (fixed - self._usual_sizes) - self.change.full_buffers

    def _passing_sizes(self, steps: list[TracedStep]) -> list[set[int]]:
        """For each step, the bytes of its blocks that are freed."""
        return [{count for block, count in step.allocations if block in self._freed} for step in steps] or [set()]

    @cached_property
    def _unrepeated_sizes(self) -> set[int]:
        """Of steps that longer runs do not repeat. A small or short batch leaves such blocks for the next to free."""
        repeated = [step for step in self._steps[len(self.opening) :] if step.kind != "left out"]
        return {*self._bytes.values()} - {count for step in repeated for _, count in step.allocations}

    @cached_property
    def _usual_sizes(self) -> set[int]:
        return {count for step in self._of_same_loop("worst") for _, count in step.allocations}

    @cached_property
    def _weight_sizes(self) -> set[int]:
        """Gradients, optimizer state and autocast's copies have the weights' sizes, or half of them."""
        first = self._steps[: 2 + len(self.sanity_check)]
        kept = [count for step in first for block, count in step.allocations if block not in self._freed]
        return {count // part for count in kept for part in (1, 2)}

    @cached_property
    def _bytes(self) -> dict[int, int]:
        return {EARLIER_BLOCK: 0, FLUSH: 0} | {block: count for block, count in self.events if count}

    @cached_property
    def _has_flushes(self) -> bool:
        return (FLUSH, 0) in self.events

    @cached_property
    def _freed(self) -> set[int]:
        return {block for block, count in self.events if not count}

    @cached_property
    def _steps(self) -> list[TracedStep]:
        steps = [TracedStep("setup", [[]])]
        for position, event in enumerate(self.events):
            if (kind := self.starts.get(position)) == "micro-batch":
                steps[-1].parts.append([])
            elif kind:
                steps.append(TracedStep("worst" if kind == "rare" else kind, [[]], kind == "rare"))
            steps[-1].parts[-1].append(event)
        return steps

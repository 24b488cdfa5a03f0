"""One way that a long run could go, put together from a trial's steps."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.trace import Event, Scaled, Trace, TracedStep

_EPOCHS = 8
# Lengths suggest lighter batches than there are when samples are packed, or padded to a fixed length. So a batch is
# never drawn lighter than this share of the lightest one that ran.
_BELOW_LIGHTEST = 0.75


@dataclass
class LongerRun:
    """Whether the worst batch fits depends on the blocks that earlier ones left, so each epoch leads up to it anew."""

    trace: Trace
    training: BatchShapes
    evaluation: BatchShapes
    size: int
    seed: int
    moves_first: bool = False  # the loop moves its batch before zero_grad, not after
    short_batch_opens_step: bool = False  # and so places the gradients; otherwise it follows full ones

    def events(self) -> Iterator[Event]:
        self._chance = random.Random(self.seed)
        trace = self.trace
        order = [self._opening(step) for step in trace.opening]
        for _ in range(_EPOCHS if self.training.shapes_vary or self.evaluation.shapes_vary else 3):
            order += self._epoch(trace.later("worst"), self.training)
            order += self._epoch(trace.later("evaluation"), self.evaluation)
        return trace.spliced(order, self.seed, self.moves_first)

    def _opening(self, step: TracedStep) -> Scaled:
        """The first batches decide where the optimizer's state lies. In a fixed order, they are those that ran."""
        return (step, [[self.size]] * len(step.parts)) if self._shapes(step).fixed_order else self._drawn(step)

    def _shapes(self, step: TracedStep) -> BatchShapes:
        return self.evaluation if step.kind == "evaluation" else self.training

    def _epoch(self, steps: list[TracedStep], shapes: BatchShapes) -> list[Scaled]:
        if not steps:
            return []
        chance, trace = self._chance, self.trace
        heaviest = max(steps, key=trace.bulk)
        usual = heaviest if shapes.shapes_vary or heaviest.kind == "evaluation" else trace.later("ordinary")[-1]

        def some() -> list[Scaled]:
            return [self._drawn(usual) for _ in range(chance.choice((0, 0, 1, 2)))]

        order = some()
        for step in chance.sample(steps, len(steps)):
            if shapes.shapes_vary and step is not heaviest and chance.random() < 0.5:
                continue
            # Earlier micro-batches are ordinary ones. The last is the one that the trial chose.
            order.append((step, [*self._drawn(step)[1][:-1], [self.size]]))
        return [*order, *some(), self._drawn(usual, shapes.last_batch(self.size))]

    def _drawn(self, step: TracedStep, last_size: int | None = None) -> Scaled:
        """The step, with batches of the shapes that the data makes."""
        shapes = self._shapes(step)
        earlier_size = last_size if last_size and self.short_batch_opens_step else self.size
        sizes = [*[earlier_size] * (len(step.parts) - 1), last_size or self.size]
        if not shapes.shapes_vary or not (weights := self.trace.weights(step)):
            return step, [[size] for size in sizes]
        least = _BELOW_LIGHTEST * self.trace.lightest(step.kind)
        return step, [
            [size * share / weight for share in shapes.draw(size, least, self._chance)]
            for size, weight in zip(sizes, weights, strict=True)
        ]

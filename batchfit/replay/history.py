"""One way that a long run could go, put together from a trial's steps."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass

from batchfit.replay.recording import Event, Recording, Scaled, Step
from batchfit.replay.stage import Stage

_EPOCHS = 8
# Lengths suggest lighter batches than there are when samples are packed, or padded to a fixed length. So a batch is
# never drawn lighter than this share of the lightest one that ran.
_BELOW_LIGHTEST = 0.75


@dataclass
class History:
    """Whether the worst batch fits depends on the blocks that earlier ones left, so each epoch leads up to it anew."""

    recording: Recording
    training: Stage
    validation: Stage
    size: int
    seed: int

    def events(self) -> Iterator[Event]:
        self._chance = random.Random(self.seed)
        recording = self.recording
        order = [self._opening(step) for step in recording.opening]
        for _ in range(_EPOCHS if self.training.shapes_vary or self.validation.shapes_vary else 3):
            order += self._epoch(recording.later("worst"), self.training)
            order += self._epoch(recording.later("validation"), self.validation)
        return recording.spliced(order, self.seed, moves_first=self.seed % 2 == 1)

    def _opening(self, step: Step) -> Scaled:
        """The first batches decide where the optimizer's state lies. In a fixed order, they are those that ran."""
        return (step, [[self.size]] * len(step.parts)) if self._stage(step).fixed_order else self._drawn(step)

    def _stage(self, step: Step) -> Stage:
        return self.validation if step.kind == "validation" else self.training

    def _epoch(self, steps: list[Step], stage: Stage) -> list[Scaled]:
        if not steps:
            return []
        chance, recording = self._chance, self.recording
        heaviest = max(steps, key=recording.bulk)
        usual = heaviest if stage.shapes_vary or heaviest.kind == "validation" else recording.later("ordinary")[-1]

        def some() -> list[Scaled]:
            return [self._drawn(usual) for _ in range(chance.choice((0, 0, 1, 2)))]

        order = some()
        for step in chance.sample(steps, len(steps)):
            if stage.shapes_vary and step is not heaviest and chance.random() < 0.5:
                continue
            # Earlier micro-batches are ordinary ones. The last is the one that the trial chose.
            order.append((step, [*self._drawn(step)[1][:-1], [self.size]]))
        return [*order, *some(), self._drawn(usual, stage.last_batch(self.size))]

    def _drawn(self, step: Step, last_size: int | None = None) -> Scaled:
        """The step, with batches of the shapes that the data makes."""
        stage = self._stage(step)
        # An epoch's short batch may follow full ones in its step, or open the step and so place the gradients.
        earlier_size = self.size if self.seed // 2 % 2 else last_size or self.size
        sizes = [*[earlier_size] * (len(step.parts) - 1), last_size or self.size]
        if not stage.shapes_vary or not (weights := self.recording.weights(step)):
            return step, [[size] for size in sizes]
        least = _BELOW_LIGHTEST * self.recording.lightest(step.kind)
        return step, [
            [size * share / weight for share in stage.draw(size, least, self._chance)]
            for size, weight in zip(sizes, weights, strict=True)
        ]

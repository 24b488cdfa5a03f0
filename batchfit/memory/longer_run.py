"""One way that a long run could go, put together from a trial's steps."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from batchfit.memory.batch_shapes import Batch, BatchShapes, TrueOrder
from batchfit.memory.events import Event
from batchfit.memory.trace import RareWork, Scaled, Trace, TracedStep

SANITY_BATCHES = 2  # that a sanity check takes from the front of the data; Lightning's default
_EPOCHS, _TRUE_EPOCHS, _EQUAL_EPOCHS = 8, 3, 4  # random orders need the most, as each epoch is a new draw
_LATE_EPOCHS = 5
_TRUE_RUNS = 4  # one for each form of the loop, before neighbours are swapped
# How runs take a fixed order, in turn. A long sample in a short last batch cuts up the cache in a way of its own.
# Their number is odd, so that each meets every form of the loop.
_ORDERS = ("filled", "as given", "shifted", "filled", "shifted")
_MOST_EQUAL_STEPS = 12  # in a row, for the batch to wander through the cache
_MOST_LEADING_STEPS = 24  # with 2, replays missed a size that failed in every second real run
_MOST_CLOSING_STEPS = 3
_STEPS_AT_RECORD = 2  # the second is placed while the first one's batch and output are alive
_EVENTS_IN_EPOCH, _LEAST_BATCHES = 40_000, 12  # of data in its true order; a longer epoch is sampled
# Lengths suggest lighter batches than there are when samples are packed, or padded to a fixed length. So a batch is
# never drawn lighter than this share of the lightest one that ran.
_BELOW_LIGHTEST = 0.75
# A few dozen fair runs seldom show what one real run in twenty meets, such as a long batch in its very first step. So
# in an unlucky run, each batch is the heaviest among this many.
_UNLUCKY_AMONG = 20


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
    is_unlucky: bool = False
    grows_slowly: bool = False

    def events(self) -> Iterator[Event]:
        self._chance = random.Random(self.seed)
        if self._order != "as given":
            self._shift_boundaries()
        trace = self.trace
        order = [self._as_in_real_run(*scaled) for scaled in self._openings()]
        order += self._with_early_rare_step(self._lead_up())
        varying = [one for one in (self.training, self.evaluation) if one.shapes_vary]
        epochs = _TRUE_EPOCHS if all(map(self._true_order, varying)) else _EPOCHS
        opening_steps = sum(step.kind == "ordinary" for step in trace.opening)
        # Where batches are equal, the late step after the others is the leap, just as the trial ran it.
        grows = trace.change.growth > 1 and (self.training.shapes_vary or self.grows_slowly)
        if not varying:
            epochs = _EPOCHS if grows else _EQUAL_EPOCHS
        for epoch in range(epochs):
            training = self._epoch(trace.later("worst"), self.training)
            if grows:
                training = [self._grown(*scaled, epoch / (epochs - 1)) for scaled in training]
            else:
                training = [self._beside_any_batch(*scaled) for scaled in training]
            # The opening has had a fixed order's first batches, and a heavy one among them must not come twice.
            order += training[opening_steps:] if epoch == 0 and self._true_order(self.training) else training
            order += self._epoch(trace.later("evaluation"), self.evaluation)
        late = self._ends_of_late_epochs()
        # A run mostly changes as an epoch begins, and what it then keeps goes where the short batch has left gaps.
        changes_at = range(len(order) + 2, len(order) + len(late), 3) if self.seed % 4 > 1 else ()
        order += late
        if final := trace.later("final"):
            # A count of steps can end the run in mid-epoch, and a full batch's output then pins a block.
            closing = [self._drawn(self._usual_step()) for _ in range(self._chance.randint(0, _MOST_CLOSING_STEPS))]
            order += [self._grown(*scaled, 1) if grows else scaled for scaled in closing]
            order += [(step, [[self.size]]) for step in final]
        return trace.spliced(order, self.seed, self.moves_first, not self.training.shapes_vary, changes_at)

    def as_validated(self) -> Iterator[Event]:
        """The steps that a validation at this size would run, where some of the data has a true order."""
        self._chance = random.Random(self.seed)
        trace = self.trace
        order = self._openings()
        training = [*trace.later("worst"), *trace.later("ordinary")]
        for shapes, steps in ((self.training, training), (self.evaluation, trace.later("evaluation"))):
            if steps and (true_order := self._true_order(shapes)):
                first, second = true_order.first(self.size, 2, self._chance)
                batches = [*true_order.heaviest(self.size), second]
                if shapes is self.evaluation:
                    batches.insert(0, first)
                earlier = [first] * (len(steps[0].parts) - 1)
                order += [self._nearest(shapes, [*earlier, batch]) for batch in batches]
            else:
                order += [(step, [[self.size]] * len(step.parts)) for step in steps]
        return trace.spliced(order)

    def _ends_of_late_epochs(self) -> list[Scaled]:
        """A step that has become the usual one gets the short batch too, whose gradients pin the large blocks."""
        shapes = self.training
        late = next((step for step in self.trace.later("worst") if step.is_rare), None)
        if not (late and self.trace.change.has_new_step):
            return []
        order: list[Scaled] = []
        for size in (self.size, shapes.last_batch(self.size), self.size) * _LATE_EPOCHS:
            share = max(shapes.draw(size, 0, self._chance)) if shapes.shapes_vary else 1
            order.append((late, [[size * share]] * len(late.parts)))
        return order

    def _usual_step(self) -> TracedStep:
        """The one from which other batches are scaled."""
        return max(self.trace.later("worst"), key=lambda step: (not step.is_rare, self.trace.bulk(step)))

    def _lead_up(self) -> list[Scaled]:
        """The steps before the first worst batch, whose outputs wander through blocks that are too small for it."""
        shapes = self.training
        if not shapes.shapes_vary or self._true_order(shapes):
            return []
        heaviest = self._usual_step()
        if self._ascends(shapes):
            return self._ascent(heaviest)
        return [self._drawn(heaviest) for _ in range(self._chance.randint(0, _MOST_LEADING_STEPS))]

    def _with_early_rare_step(self, lead_up: list[Scaled]) -> list[Scaled]:
        """The cache that it then flushes has only light batches' segments, and what is left of them decides."""
        change = self.trace.change
        rare = [step for step in self.trace.later("worst") if step.is_rare]
        if not (rare and lead_up) or change.growth > 1 or change.has_new_step or self._chance.random() < 0.5:
            return lead_up
        place = self._chance.randrange(len(lead_up))
        step = self._chance.choice(rare)
        return [*lead_up[:place], (step, [self._beside_drawn_batch() for _ in step.parts]), *lead_up[place:]]

    def _ascends(self, shapes: BatchShapes) -> bool:
        """The other runs stand for the same data with a few rows changed."""
        return bool(shapes.record_shares) and self._order != "filled"

    def _ascent(self, step: TracedStep) -> list[Scaled]:
        """Sorted data outgrows its blocks again and again, and what it keeps pins them."""
        shapes = self.training
        *rising, top = shapes.record_shares
        # The cache is flushed every few records, and the top may come at any point between two flushes.
        left_out = self._chance.sample(rising[:-1], self._chance.randint(0, len(rising[:-1]) // 2))
        shares = [share for share in (*rising, top) if share not in left_out for _ in range(_STEPS_AT_RECORD)]
        if self._is_scaled(shapes):
            batches = [shapes.batch_at(self.size, [share] * len(shapes.fields)) for share in shares]
            return [self._nearest(shapes, [batch] * len(step.parts)) for batch in batches]
        weights = self.trace.weights(step)
        return [(step, [[self.size * share / weight] for weight in weights]) for share in shares if weights]

    def _as_in_real_run(self, step: TracedStep, sizes: Sequence[Batch | Sequence[float]]) -> Scaled:
        """A trial evaluates after its first step only to bring hooks forward, so that pass shrinks to one sample."""
        is_brought_forward = step.kind == "evaluation" and step not in self.trace.sanity_check
        return step, [[1]] * len(step.parts) if is_brought_forward else sizes

    def _grown(self, step: TracedStep, sizes: Sequence[Batch | Sequence[float]], progress: float) -> Scaled:
        """The late step was traced at the run's end, and the others at its beginning. How it got there is unknown."""
        most = self.trace.change.growth
        if self.grows_slowly:  # each record then finds segments that are only just too small
            growth = (1 + (most - 1) * progress) / (most if step.is_rare else 1)
        else:
            growth = most if progress and not step.is_rare else 1
        return step, [part if isinstance(part, Batch) else [size * growth for size in part] for part in sizes]

    def _beside_any_batch(self, step: TracedStep, sizes: Sequence[Batch | Sequence[float]]) -> Scaled:
        """A trial gives rare work the worst batch. In the real run, what lighter ones leave cuts up the cache too."""
        if not (step.is_rare and self.training.shapes_vary):
            return step, sizes
        return step, [self._beside_drawn_batch() if self._chance.random() < 0.5 else part for part in sizes]

    def _beside_drawn_batch(self) -> RareWork:
        return RareWork(self.size, self.size * max(self.training.draw(self.size, 0, self._chance)))

    @property
    def _order(self) -> str:
        return _ORDERS[self.seed % len(_ORDERS)]

    def _shift_boundaries(self) -> None:
        def shifted(shapes: BatchShapes) -> BatchShapes:
            if not shapes.true_order:
                return shapes
            return replace(
                shapes, true_order=shapes.true_order.shifted(self.size, self._order == "filled", self._chance)
            )

        self.training = shifted(self.training)
        self.evaluation = shifted(self.evaluation)

    def _true_order(self, shapes: BatchShapes) -> TrueOrder | None:
        return shapes.true_order if self._is_scaled(shapes) else None

    def _is_scaled(self, shapes: BatchShapes) -> bool:
        return (shapes is self.evaluation) in self.trace.scalings

    def _nearest(self, shapes: BatchShapes, batches: list[Batch]) -> Scaled:
        """The traced step that takes the least scaling, as kernels change with the shape."""
        trace = self.trace
        if shapes is self.evaluation:
            return (trace.later("evaluation") * 2)[1], batches  # it follows one of its own loop
        steps = (step for step in trace.later("worst") + trace.later("ordinary") if len(step.parts) == len(batches))
        return min(steps, key=lambda step: trace.scalings[False].distance(step.parts[-1], batches[-1])), batches

    def _openings(self) -> list[Scaled]:
        """The first batches decide where the optimizer's state lies."""
        trains = [step for step in self.trace.opening if step.kind == "ordinary"]
        first = self._first_batches(trains, self.training)
        first |= self._first_batches(self.trace.sanity_check[:SANITY_BATCHES], self.evaluation)
        openings = [(step, first[step]) if step in first else self._opening(step) for step in self.trace.opening]
        if trains and self.is_unlucky and self.training.has_rare_draws:
            openings[self.trace.opening.index(trains[0])] = self._with_rare_draw(trains[0])
        return openings

    def _with_rare_draw(self, step: TracedStep) -> Scaled:
        """What comes by chance can come in the very first step, beside which the libraries' workspaces are placed."""
        rare = [one.height for one in self.trace.later("worst") if one.is_rare]
        factor = max(1.0, max(rare, default=0) / max(1, step.height))
        if self.trace.change.growth > 1:  # how much of that is the run's rise is unknown
            factor = self._chance.uniform(1, factor)
        return step, [[self.size * factor]] * len(step.parts)

    def _first_batches(self, steps: list[TracedStep], shapes: BatchShapes) -> dict[TracedStep, list[Batch]]:
        if not (true_order := self._true_order(shapes)):
            return {}
        batches = iter(true_order.first(self.size, sum(len(step.parts) for step in steps), self._chance))
        return {step: [next(batches) for _ in step.parts] for step in steps}

    def _true_epoch(self, true_order: TrueOrder, shapes: BatchShapes, usual: TracedStep) -> list[Scaled]:
        """Under accumulation a trace leaves micro-batches out, so the seed decides which of them open a step."""
        parts = len(usual.parts)
        events = max(map(len, usual.parts))
        batches = true_order.epoch(self.size, max(_LEAST_BATCHES, _EVENTS_IN_EPOCH // max(1, events)), self._chance)
        if self.seed >= _TRUE_RUNS:
            # Kernels' scratch space is not scaled exactly, and a small change can decide what is pinned.
            # Swapping neighbours keeps the shapes, and shows whether the size lasts by chance.
            for index in range(1, len(batches) - 2):
                if self._chance.random() < 0.5:
                    batches[index], batches[index + 1] = batches[index + 1], batches[index]
        batches = batches[:1] * (self.seed % parts) + batches
        batches += batches[-1:] * (-len(batches) % parts)
        return [self._nearest(shapes, batches[start : start + parts]) for start in range(0, len(batches), parts)]

    def _opening(self, step: TracedStep) -> Scaled:
        """The batches that ran are those of any fixed order, and a sampler may have one unknown to us."""
        shapes = self._shapes(step)
        if self._ascends(shapes) and (weights := self.trace.weights(step)):
            # Under accumulation a trial's first step has a worst batch, in whose blocks all later ones would fit.
            return step, [[self.size * min(1, shapes.record_shares[0] / weight)] for weight in weights]
        if shapes.fixed_order or (not shapes.shuffled and self._order == "as given"):
            return step, [[self.size]] * len(step.parts)
        return self._drawn(step)

    def _shapes(self, step: TracedStep) -> BatchShapes:
        return self.evaluation if step.kind == "evaluation" else self.training

    def _epoch(self, steps: list[TracedStep], shapes: BatchShapes) -> list[Scaled]:
        if not steps:
            return []
        if true_order := self._true_order(shapes):
            return self._true_epoch(true_order, shapes, steps[0])
        if not shapes.shapes_vary:
            return self._equal_epoch(steps, shapes)
        chance = self._chance
        heaviest = max(steps, key=self.trace.bulk)

        def some() -> list[Scaled]:
            return [self._drawn(heaviest) for _ in range(chance.choice((0, 0, 1, 2)))]

        has_rare_step = any(step.is_rare for step in steps)
        order = [] if has_rare_step else some()
        for step in chance.sample(steps, len(steps)):
            if step is not heaviest and not step.is_rare and chance.random() < 0.5:
                continue
            if has_rare_step:  # it meets the output of a usual step too, and not only the worst one's
                order += some()
            # Earlier micro-batches are ordinary ones. The last is the one that the trial chose.
            order.append((step, [*self._drawn(step)[1][:-1], [self.size]]))
        return [*order, *some(), self._drawn(heaviest, shapes.last_batch(self.size))]

    def _equal_epoch(self, steps: list[TracedStep], shapes: BatchShapes) -> list[Scaled]:
        """Equal steps need not repeat the cache: each batch is placed while the last lives, and can wander for long."""
        chance = self._chance
        trace = self.trace
        if shapes is self.evaluation:
            usual = max(steps, key=lambda step: (step.is_repeatable, trace.bulk(step)))
            order = [*steps, *[usual] * chance.randint(0, _MOST_EQUAL_STEPS if usual.is_repeatable else 0)]
        else:
            usual = trace.later("ordinary")[-1]
            # A rare step comes twice, since the usual ones after it leave their outputs elsewhere than a short batch.
            heavy = [*steps, *(step for step in steps if step.is_rare)]
            order = []
            for step in chance.sample(heavy, len(heavy)):
                order += [*[usual] * chance.choice((0, 0, 1, 2, 3)), step]
            order += [usual] * chance.randint(0, _MOST_EQUAL_STEPS)
        return [*map(self._drawn, order), self._drawn(usual, shapes.last_batch(self.size))]

    def _drawn(self, step: TracedStep, last_size: int | None = None) -> Scaled:
        """The step, with batches of the shapes that the data makes."""
        shapes = self._shapes(step)
        earlier_size = last_size if last_size and self.short_batch_opens_step else self.size
        sizes = [*[earlier_size] * (len(step.parts) - 1), last_size or self.size]
        among = _UNLUCKY_AMONG if self.is_unlucky else 1
        if step.kind in ("ordinary", "worst", "evaluation") and self._is_scaled(shapes) and not step.is_rare:
            return step, [shapes.draw_batch(size, self._chance, among) for size in sizes]
        if not shapes.shapes_vary or not (weights := self.trace.weights(step)):
            return step, [[size] for size in sizes]
        least = _BELOW_LIGHTEST * self.trace.lightest(step.kind)
        return step, [
            [size * share / weight for share in shapes.draw(size, least, self._chance, among)]
            for size, weight in zip(sizes, weights, strict=True)
        ]

"""Replay a trial's allocations on the allocator's model: at other sizes, and as longer runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from batchfit.core.records import Plan
from batchfit.memory.allocator import CachingAllocator
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.events import Event
from batchfit.memory.longer_run import LongerRun
from batchfit.memory.sizes import LESS_ROOM, descending, varied_room
from batchfit.memory.thinning import thinned
from batchfit.memory.trace import BatchExtents, NotTracedError, StepKind, Trace
from batchfit.report import messages

_MOST_RUNS = 24
_LOOP_FORMS = 4  # the runs that are replayed however long they take
_ORDERED_RUNS, _EQUAL_RUNS = 40, 12  # with 18, one size in twenty failed once a few rows were dropped
_CALM_RUNS = 3  # enough, if the allocator never ran short in them
_ROOMY_SHARE = 0.75  # one is, if its cache took no more of the room; other orders take up to 0.2 more
_FORECAST_ROOM = 0.99  # validation draws other runs, and should pass them all the same
_NEIGHBOURHOOD = 0.05
_LESS_ROOM_FOR_EQUAL_STEPS = 0.005  # they are scaled exactly
# Work is counted rather than timed, so that a busy machine gets the same answer.
MOST_REQUESTS = 4_000_000


@dataclass(frozen=True)
class Room:
    """What a trial's own allocations may reserve."""

    cap_bytes: int  # in a validation
    budget_bytes: int  # in the real run
    max_split_bytes: float
    margin_bytes: int = 0  # of the budget


class Replays:
    def __init__(
        self,
        events: list[Event],
        starts: dict[int, StepKind],
        size: int,
        shapes: tuple[BatchShapes, BatchShapes],  # of training, and of evaluation
        room: Room,
        extents: BatchExtents | None = None,
    ) -> None:
        # Copies, as a longer run tells the two apart by identity.
        self._shapes = replace(shapes[0]), replace(shapes[1])
        self._trace, self._room = Trace(*thinned(events, starts), size), room
        self._requests = 0
        self.warning: str | None = None
        # More room can end a run too: the cap makes the allocator flush its cache before anything pins it.
        self._trial_fits_budget = self._served(events, room.budget_bytes) is not None
        if not self._trace.is_whole():
            raise NotTracedError("its steps allocate nothing")
        if not self._trial_fits_budget and not self._served(events, room.cap_bytes):
            raise NotTracedError("a replay does not repeat the trial, as with CUDA graphs")
        for evaluates, stage in enumerate(shapes):
            self._trace.learn_scaling(stage, extents or {}, bool(evaluates))
        self._orders = {
            evaluates: order for evaluates in self._trace.scalings if (order := shapes[evaluates].true_order)
        }
        varies = any(stage.shapes_vary and bool(index) not in self._orders for index, stage in enumerate(shapes))
        self._has_rare_step = "rare" in starts.values()  # the trace leaves out the steps that lead up to it
        varies |= self._has_rare_step
        runs = _ORDERED_RUNS if self._orders else _EQUAL_RUNS
        self._seeds = list(range(max(_MOST_RUNS, runs) if varies else runs))
        # Where the cache is only roughly known, or one packing decides all, some runs get a little less room.
        self._less_room = LESS_ROOM if self._has_rare_step or self._orders else 0.0
        self._forecast_room = _FORECAST_ROOM
        if not (varies or self._orders):  # then validation draws the same runs
            self._less_room, self._forecast_room = _LESS_ROOM_FOR_EQUAL_STEPS, 1.0

    def objection(self) -> str | None:
        """What a longer run would suffer. It gets the whole budget: this is what the margin is for."""
        if not self._trial_fits_budget:
            return messages.FRAGMENTS
        self._requests = 0
        objection, done = self._objection(self._trace.size, self._room.budget_bytes)
        if not objection and done < len(self._seeds):
            self.warning = messages.PARTLY_REPLAYED.format(done=done, planned=len(self._seeds))
        return objection

    def forecast(self, most: int) -> int | None:
        """The largest size up to ``most`` that should pass validation; None if the replays cannot tell."""
        self._requests, room = 0, int(self._forecast_room * self._room.budget_bytes)
        for size in self._candidates(most):
            # Once the work is spent, this is the largest size that nothing speaks against. Validation will judge it.
            if self._fits_cap(size) and (self._requests > MOST_REQUESTS or not self._objection(size, room)[0]):
                return size
        return None

    def forecast_among(self, plan_within: Callable[[int], Plan | None], most: int) -> int | None:
        """Planned sizes lie far apart, and seldom near the limit, so their longer runs are left to validation."""
        plans = filter(None, map(plan_within, self._candidates(most)))
        return next(filter(self._fits_cap, dict.fromkeys(plan.micro_batch_size for plan in plans)), None)

    def _candidates(self, most: int) -> Iterator[int]:
        return descending(min(most, self._trace.tensor_limit(self._room.cap_bytes)))

    def _objection(self, size: int, room_bytes: int) -> tuple[str | None, int]:
        """And how many of the longer runs have been replayed, or need not be."""
        done = retries = 0
        while done < len(self._seeds) and (done < _LOOP_FORMS or self._requests <= MOST_REQUESTS):
            seed = self._seeds[done]
            room = varied_room(room_bytes, seed // 2, self._less_room)
            if not (allocator := self._served(self._longer_run(size, seed).events(), room)):
                self._seeds.insert(0, self._seeds.pop(done))  # it is the likeliest to end the next size too
                return messages.FRAGMENTS, done
            done, retries = done + 1, retries + allocator.retries
            is_enough = done >= _CALM_RUNS or (done == 1 and allocator.peak_bytes <= _ROOMY_SHARE * room)
            if is_enough and not retries and not self._has_rare_step:
                done = len(self._seeds)

        def steady_retries(steps: int) -> int:
            steady = self._served(self._trace.steady_run(size, steps), self._room.budget_bytes)
            return steady.retries if steady else 0

        retries_constantly = (settling := steady_retries(3)) and steady_retries(7) >= settling + 4
        return messages.CONSTANT_RETRIES if retries_constantly else None, done

    def _longer_run(self, size: int, seed: int) -> LongerRun:
        # The worst batch joins every field's longest sample, and real ones pack a little differently. So a size that
        # lasts only through a lucky packing is not trusted: a third of the runs are just below it.
        joins = any(len(stage.fields) > 1 and not stage.true_order for stage in self._shapes)
        if seed % 3 == 2 and joins and not self._orders:
            size = round(size * (1 - _NEIGHBOURHOOD * (seed + 1) / _MOST_RUNS))
        return LongerRun(
            self._trace, *self._shapes, size, seed, moves_first=seed % 2 == 1, short_batch_opens_step=seed % 4 < 2
        )

    def _fits_cap(self, size: int) -> bool:
        events = self._longer_run(size, 0).as_validated() if self._orders else self._trace.at_size(size)
        return self._served(events, self._room.cap_bytes) is not None

    def _served(self, events: Iterable[Event], capacity_bytes: int) -> CachingAllocator | None:
        """The allocator after it has served them; None if it ran out of memory."""
        allocator = CachingAllocator(capacity_bytes, self._room.max_split_bytes)
        fits = allocator.run(events)
        self._requests += allocator.requests
        return allocator if fits else None

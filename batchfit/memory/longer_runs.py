"""Which longer runs a trial's steps call for."""

from collections.abc import Iterable
from dataclasses import replace

from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.events import Event
from batchfit.memory.longer_run import LongerRun
from batchfit.memory.replay import LESS_ROOM, Runs
from batchfit.memory.thinning import thinned
from batchfit.memory.trace import NO_CHANGE, BatchExtents, LateChange, NotTracedError, StepKind, Trace

_VARYING_RUNS = 24  # six for each form of the loop
_ORDERED_RUNS, _EQUAL_RUNS = 40, 12  # with 18, one size in twenty failed once a few rows were dropped
_DRAWN_RUNS = 48  # with 24, a size passed that one real run in twenty did not survive
_SPARE_RUNS = 60
_MIXTURE_RUNS = 16  # each of whose steps fills the memory, so each run shows more
_LOOP_FORMS = 4  # where a batch is moved, and where the short one falls in its step
_NEIGHBOURHOOD = 0.05  # of the size; as far as real batches pack differently from the worst one
_MISPLACED = 0.01  # of the size
_LEAST_MISPLACED_SIZE = 30  # below it, one more sample would take most of the margin
_LESS_ROOM_FOR_EQUAL_STEPS = 0.005  # they are scaled exactly


class LongerRuns:
    """Raises ``NotTracedError`` if the steps cannot be told apart."""

    def __init__(
        self,
        events: list[Event],
        starts: dict[int, StepKind],
        size: int,
        shapes: tuple[BatchShapes, BatchShapes],  # of training, and of evaluation
        extents: BatchExtents,
        change: LateChange = NO_CHANGE,
    ) -> None:
        trace = Trace(*thinned(events, starts), size, change)
        if not trace.is_whole():
            raise NotTracedError("its steps allocate nothing")
        self.trace = trace.without_tiny_blocks()
        # Copies, as a longer run tells the two apart by identity.
        self._training = replace(shapes[0])
        self._evaluation = replace(shapes[1])
        self._has_order = False
        self._has_rare_step = "rare" in starts.values()  # the trace leaves out the steps that lead up to it
        self._varies = self._has_rare_step
        for evaluates, stage in ((False, self._training), (True, self._evaluation)):
            self.trace.learn_scaling(stage, extents, evaluates)
            if stage.true_order and evaluates in self.trace.scalings:
                self._has_order = True
            elif stage.shapes_vary:
                self._varies = True
        self.runs = self._runs()

    @property
    def are_alike(self) -> bool:
        """Then another trial's trace gives the same runs."""
        return not self._varies and not self._has_order

    def as_validated(self, size: int) -> Iterable[Event]:
        return self._longer_run(size, 0).as_validated() if self._has_order else self.trace.at_size(size)

    def _runs(self) -> Runs:
        if self._training.is_mixture:
            return Runs(self._mixture_events, list(range(_MIXTURE_RUNS)), least=_MIXTURE_RUNS // 2)
        if self._has_order:
            count, less_room = _ORDERED_RUNS, LESS_ROOM  # one packing decides all
        elif self._training.cost_shares:
            count, less_room = _DRAWN_RUNS, LESS_ROOM
        elif self._has_rare_step:
            count, less_room = _VARYING_RUNS, LESS_ROOM  # the cache is only roughly known
        elif self._varies:
            count = _VARYING_RUNS
            less_room = 0.0
        else:
            count = _EQUAL_RUNS
            less_room = _LESS_ROOM_FOR_EQUAL_STEPS
        spare = _SPARE_RUNS if self._varies else 0
        return Runs(
            lambda size, seed: self._longer_run(size, seed).events(),
            list(range(count + spare)),
            least=_LOOP_FORMS,
            less_room=less_room,
            forms=2,
            unlucky=set(filter(_is_unlucky, range(count + spare))) if self._training.cost_shares else (),
            may_stop_if_calm=not self._has_rare_step,
            are_unlike=self._has_order,
            spare=spare,
        )

    def _mixture_events(self, size: int, seed: int) -> Iterable[Event]:
        return LongerRun(self.trace, self._training, self._evaluation, size, seed, moves_first=seed % 2 == 1).events()

    def _longer_run(self, size: int, seed: int) -> LongerRun:
        # The worst batch joins every field's longest sample, and real ones pack a little differently. So a size that
        # lasts only through a lucky packing is not trusted: a third of the runs are just below it.
        stages = self._training, self._evaluation
        joins = any(len(stage.fields) > 1 and not stage.true_order for stage in stages)
        if seed % 3 == 2 and joins and not self._has_order:
            size = round(size * (1 - _NEIGHBOURHOOD * (seed % _VARYING_RUNS + 1) / _VARYING_RUNS))
        # A search ends just below the first size that fails in replays, and they can misplace that by a sample or two.
        if seed % 3 == 1 and self._varies and not self._has_order:
            size += max(round(size * _MISPLACED), int(size >= _LEAST_MISPLACED_SIZE))
        return LongerRun(
            self.trace,
            *stages,
            size,
            seed,
            moves_first=seed % 2 == 1,
            short_batch_opens_step=seed % 4 < 2,
            is_unlucky=_is_unlucky(seed),
            grows_slowly=seed % 8 < 4,
        )


def _is_unlucky(seed: int) -> bool:
    return seed % 7 >= 4

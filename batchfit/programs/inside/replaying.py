"""Replays of a program's trial: longer runs from its first steps, the whole of it, and its largest pile."""

import itertools
from dataclasses import replace

from batchfit.core.requests import TrialRequest
from batchfit.devices.base import Device
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.pile_epochs import PileEpochs
from batchfit.memory.pile_run import PileRun, PileShape
from batchfit.memory.whole_run import WholeRun
from batchfit.programs.inside.loops import Loop
from batchfit.programs.inside.projection import Projection
from batchfit.programs.inside.recorder import ProgramRecorder
from batchfit.report import messages
from batchfit.trial.control import Control
from batchfit.trial.replaying import Judgement, fragmented, judge

_FORECAST_FILL = 0.995


def replayed(
    recorder: ProgramRecorder,
    control: Control,
    device: Device,
    request: TrialRequest,
    shapes: BatchShapes,
    piling: Projection | None,
) -> Judgement:
    def opening(most: int | None) -> Judgement:
        return judge(recorder, control, device, replace(request, forecast_up_to=most), (shapes, BatchShapes()))

    events, split = recorder.all_events, recorder.max_split_bytes
    room = int(_FORECAST_FILL * (control.cap_bytes or 0)) - (device.baseline_bytes or 0)
    if not events or not (piling or request.forecast_up_to):
        return opening(request.forecast_up_to)
    if not piling:
        whole = WholeRun(events, recorder.turn_starts, request.size, room, split)
        judgement = opening(most := whole.largest_size(request.forecast_up_to or 0))
        return replace(judgement, forecast=whole.largest_size(judgement.forecast or most))

    judgement, pile = opening(request.forecast_up_to), None
    if piling.largest:
        (loop, shape), weights_end = piling.largest, min(recorder.turn_starts, default=0)
        events = events[: loop.traced_until]
        pile = PileRun.of(events, loop.full_turn_ends, loop.turns_per_step, request.size, weights_end, shape)
        if request.validation and not judgement.failure:
            computed = pile if piling.missing_bytes else None
            budget = (control.budget_bytes or 0) - (device.baseline_bytes or 0)
            is_cut_up = computed and computed.fits(request.size, room, split) is False
            if is_cut_up or not _epochs(recorder, loop, shape, computed, request.size).fits(budget, split):
                # Replays of one epoch would only propose the next size, which is no likelier to last.
                judgement = Judgement(fragmented(messages.FRAGMENTS), request.size - 1 if is_cut_up else None)
    if pile is None:
        # The first steps say nothing of the room that a pile leaves.
        return replace(judgement, forecast=None) if request.validation and not judgement.failure else judgement
    return replace(judgement, forecast=judgement.forecast and pile.largest_size(judgement.forecast, room, split))


def _epochs(recorder: ProgramRecorder, loop: Loop, shape: PileShape, computed: PileRun | None, size: int) -> PileEpochs:
    events, until = recorder.all_events, loop.traced_until
    following = events[until:] if until and not shape.spans_run else []
    if computed and (lengthened := computed.events(size)):
        return PileEpochs(list(lengthened), loop.traced_from, (), following)
    ends = sorted({*(recorder.step_ends if loop.trains else recorder.turn_starts)})
    steady = {*loop.full_turn_ends} - {loop.last_turn_end}
    steps = itertools.groupby(itertools.pairwise(ends), lambda span: span[1] in steady)
    row = max((list(row) for is_steady, row in steps if is_steady), key=len, default=[])
    bounds = sorted({bound for span in row for bound in span if bound >= loop.traced_from})
    return PileEpochs(events[:until], loop.traced_from, bounds, following)

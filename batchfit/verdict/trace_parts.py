"""Cut a trial's trace into the parts that replays are built from."""

import itertools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from batchfit.memory.events import FLUSH, Event, height, position_of
from batchfit.memory.pile_epochs import PileEpochs, PileScale, PileSteps
from batchfit.memory.pile_run import PileRun, PileShape
from batchfit.memory.thinning import reaching_outside
from batchfit.memory.trace import NO_CHANGE, LateChange, StepKind
from batchfit.memory.whole_run import WholeRun, heaviest_turn, late_steps
from batchfit.recording.allocations import Allocations
from batchfit.recording.loops import Loop
from batchfit.recording.recording import Recording

_CLOSING_STEPS = 8  # a heaviest step among a trial's last is taken to show growth, and no rare event
_BEYOND_A_TURN = 4  # times what a turn usually keeps; so large a block is no part of the pile
_LAST_STEPS = 3  # work that comes now and then is not in all of them
_MORE_WORK = 1.2  # times a step's requests; kernels' scratch space comes and goes by less
_CLEARLY_HEAVIER = 1.1
_SAME_WORK = 1.5  # times an early step's requests; a step with more has other work in it, such as an evaluation


def opening_of(allocations: Allocations) -> tuple[list[Event], dict[int, StepKind], LateChange]:
    """The first steps, the heaviest of the later ones, and what follows the last. A short trial is all opening."""
    events = allocations.events
    if not allocations.opening_bounds:
        return events, allocations.step_starts, NO_CHANGE
    *firsts, end = allocations.opening_bounds
    if not firsts:
        return [], {}, NO_CHANGE
    starts = {at: kind for at, kind in allocations.step_starts.items() if firsts[0] < at < end}
    starts |= zip(firsts, _opening_kinds(allocations), strict=True)
    opening = events[:end]
    later_ends = [at for at in allocations.step_ends if at >= end]
    change = NO_CHANGE
    late: dict[StepKind, tuple[int, int]] = {}
    if found := late_steps(events, later_ends, allocations.piling_turn_ends):
        late["rare"] = found.heaviest  # longer runs repeat it as they do a worst batch
        has_grown = found.heaviest == found.fullest and _shows_growth(allocations, found.heaviest)
        change = _change_by(events, end, found.fullest, has_grown)
        change = change._replace(has_new_step=_has_new_step(allocations))
    if final := _final_work(allocations):
        late["final"] = final
    for kind, (first, last) in late.items():
        starts[len(opening)] = "left out"
        opening += reaching_outside(events[end:first])
        starts[len(opening)] = kind
        micro_batches = (at for at in allocations.step_starts if first < at < last and kind == "rare")
        starts |= {len(opening) + at - first: "micro-batch" for at in micro_batches}
        opening += events[first:last]
        end = last
    return opening, starts, change


def _opening_kinds(allocations: Allocations) -> list[StepKind]:
    """Longer runs need a worst step, and an ordinary one after it."""
    spans = list(itertools.pairwise(allocations.opening_bounds))
    worst = {number for number in allocations.worst_steps if number < len(spans) - 1} or {1}
    kinds: list[StepKind] = ["worst" if number in worst else "ordinary" for number in range(len(spans))]
    first_worst = min(worst)
    rare = _with_work_by_the_count(allocations, spans[first_worst:])
    if others := [number for number in range(first_worst + 1, len(spans)) if spans[number] not in rare]:
        kinds[others[-1]] = "ordinary"
        return ["rare" if span in rare else kind for span, kind in zip(spans, kinds, strict=True)]
    return kinds


def _with_work_by_the_count(allocations: Allocations, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of the steps after the first, which has a worst batch. Such work would falsify the weights of the batches."""
    singled_out = [span for span in spans[1:] if _is_singled_out(allocations, span)]
    usual = [span for span in spans if span not in singled_out]

    def outdoes_usual(span: tuple[int, int], measure: Callable[[list[Event]], int]) -> bool:
        own, *others = (measure(allocations.events[slice(*one)]) for one in (span, *usual))
        return own > _CLEARLY_HEAVIER * max(others)

    return [span for span in singled_out if outdoes_usual(span, height) or outdoes_usual(span, _largest_block)]


def _largest_block(events: list[Event]) -> int:
    return max((count for _, count in events), default=0)


def _is_singled_out(allocations: Allocations, span: tuple[int, int]) -> bool:
    ends = allocations.singled_out_ends
    return bisect_right(ends, span[0]) < bisect_right(ends, span[1])


def _final_work(allocations: Allocations) -> tuple[int, int] | None:
    """What follows the last step, up to its peak, if no block of the first steps is large enough for it."""
    if not allocations.step_ends or allocations.piling_turn_ends:  # a pile's join is in the pile's own replays
        return None
    events = allocations.events
    start = max(allocations.step_ends[-1], allocations.opening_bounds[-1])
    sizes = {block: count for block, count in events if count}
    alive = peak = 0
    end = start
    for at, (block, count) in enumerate(events[start:], start + 1):
        if not count and block != FLUSH and position_of(block) < allocations.opening_bounds[1]:
            break  # the run lets go of its weights or its optimizer's state, which longer runs must keep
        alive += count or -sizes.get(block, 0)
        if alive > peak:
            peak, end = alive, at
    steps = events[allocations.opening_bounds[0] : allocations.opening_bounds[-1]]
    largest_in_steps = _largest_block(steps)
    return (start, end) if any(count > largest_in_steps for _, count in events[start:end]) else None


def _shows_growth(allocations: Allocations, late: tuple[int, int]) -> bool:
    """Whether all steps have grown by then, or that one is a rare event."""
    requests = partial(_requests_in, allocations)
    early = [requests(span) for span in itertools.pairwise(allocations.opening_bounds)]
    if len(requests(late)) > _SAME_WORK * max(map(len, early)):
        return False
    later = itertools.pairwise(end for end in allocations.step_ends if end >= late[1])
    largest_blocks = [max(requests(span), default=0) for span in later]
    if len(largest_blocks) < _CLOSING_STEPS:
        return True
    # Growth from epoch to epoch has its first heaviest step well before the end, and no step is then as the early ones.
    lasts = max(requests(late), default=0) in largest_blocks[-_CLOSING_STEPS:]
    return lasts and max(itertools.chain(*early), default=0) not in largest_blocks


def _has_new_step(allocations: Allocations) -> bool:
    """Whether each of the last steps makes clearly more requests than the first ones did."""
    early, last = (
        [len(_requests_in(allocations, span)) for span in itertools.pairwise(ends)]
        for ends in (allocations.opening_bounds, allocations.step_ends[-_LAST_STEPS - 1 :])
    )
    return min(last, default=0) > _MORE_WORK * min(early)


def _requests_in(allocations: Allocations, span: tuple[int, int]) -> list[int]:
    return [count for _, count in allocations.events[slice(*span)] if count]


def _change_by(events: list[Event], opening_end: int, late: tuple[int, int], has_grown: bool) -> LateChange:
    lasting = _still_alive(events, opening_end, *late)
    passing = {block for block, count in events[: late[1]] if not count}
    before, after = (
        max((count for block, count in stretch if block in passing), default=0)
        for stretch in (events[:opening_end], events[slice(*late)])
    )
    return LateChange(lasting, max(1.0, after / before) if has_grown and before else 1.0)


def _still_alive(events: list[Event], start: int, made_before: int, end: int) -> tuple[int, ...]:
    """The bytes of the blocks that were made between the first two positions, and are not freed by the last."""
    freed = {block for block, count in events[start:end] if not count}
    return tuple(count for block, count in events[start:made_before] if count and block not in freed)


def pile_run_of(recording: Recording, loop: Loop, shape: PileShape) -> PileRun | None:
    allocations = recording.allocations
    events = allocations.events[: loop.traced_until]
    shape = replace(shape, heavy_turn=heaviest_turn(allocations.events, allocations.turn_starts))
    if loop.traced_until:
        lasting = _lasting_from(allocations, loop.traced_until)
        shape = replace(shape, lasting=[count for count in lasting if count > _BEYOND_A_TURN * shape.bytes_per_turn])
    if shape.spans_run:
        shape = replace(shape, epoch_samples=recording.notes.shapes[0].length)
    size = recording.request.size
    return PileRun.of(events, loop.full_turn_ends, loop.turns_per_step, size, _weight_counts(allocations), shape)


def _lasting_from(allocations: Allocations, start: int) -> tuple[int, ...]:
    """The bytes of later blocks that the last step still has, other than what each step leaves for the next."""
    if len(allocations.step_ends) < 3:
        return ()
    before_last_two, _, end = allocations.step_ends[-3:]
    return _still_alive(allocations.events, start, before_last_two, end)


def whole_run_of(recording: Recording) -> WholeRun:
    allocations = recording.allocations
    return WholeRun(allocations.events, allocations.turn_starts, recording.request.size, _weight_counts(allocations))


def _weight_counts(allocations: Allocations) -> set[int]:
    """Gradients, optimizer state and autocast's copies have the weights' sizes, or half of them."""
    before_steps = allocations.events[: min(allocations.turn_starts, default=0)]
    return {count // part for _, count in before_steps for part in (1, 2)}


def pile_epochs_of(recording: Recording, loop: Loop, shape: PileShape, computed: PileRun | None) -> PileEpochs:
    """``computed`` lengthens a pass that the trial cut short."""
    allocations = recording.allocations
    until = loop.traced_until
    following = allocations.events[until:] if until and not shape.spans_run else []
    size = recording.request.size
    scale = PileScale(size, _weight_counts(allocations), shape.follows_size)
    if computed and (lengthened := computed.events(size)):
        return PileEpochs(list(lengthened), loop.traced_from, PileSteps(), following, scale)
    ends = sorted({*(allocations.step_ends if loop.trains else allocations.turn_starts)})
    steady = {*loop.full_turn_ends} - {loop.last_turn_end}
    steady_spans = [span for span in itertools.pairwise(ends) if span[1] in steady and span[0] >= loop.traced_from]
    bounds = [end for end in ends if steady_spans and steady_spans[0][0] <= end <= steady_spans[-1][1]]
    passes = max(len(one.passes) for one in (loop, *loop.inner))
    unsteady = set(bounds) - steady
    singled_out = {span[1] for span in itertools.pairwise(bounds) if _is_singled_out(allocations, span)}
    draws = bool(loop.generators)
    steps = PileSteps(bounds, unsteady, loop.worst_turn_ends, shape.spans_run, draws, passes, singled_out)
    return PileEpochs(allocations.events[:until], loop.traced_from, steps, following, scale)

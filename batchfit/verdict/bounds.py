"""Bound what a trial did not run at full size: turns that only small batches met, and the extremes of random costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchfit.recording.costs import Costs, Spread
from batchfit.recording.learned import Mark
from batchfit.recording.loops import Loop
from batchfit.recording.novelty import COST, WIDTH
from batchfit.recording.recording import WITHOUT_GRADIENTS, Recording
from batchfit.report import messages
from batchfit.report.text import listed_places
from batchfit.verdict.projection import LARGE_SHARE
from batchfit.verdict.unbuilt import Unbuilt, unbuilt_memory

_LOOSEST = 4.0  # a bound charges all of an excess to the samples; beyond this it is plainly no guide
_MOST_FOR_UNBUILT = 8.0  # it may take all the memory by that figure, and the real run still fit
_AVERAGED = 0.5  # of a small batch's spread, by the sample; less shows that each sample has a draw of its own
ENOUGH_DRAWS = 100  # to say anything of a tail


@dataclass
class Bounds:
    stretch: float = 1.0
    gaps: list[str] = field(default_factory=list)


def bounds_of(recording: Recording) -> Bounds:
    """A probe goes less far, so it answers only for the draws that it has made again."""
    bounds = Bounds()
    if recording.request.scouts:
        return bounds
    for loop in recording.course.working_loops:
        spread = recording.spread_of(loop)
        full = loop.costs.get(True)
        if spread and full and full.top and not _varies_through_inner_loop(recording, loop, spread):
            _bound_draws(bounds, recording, loop, spread, full)
    if recording.request.validation:
        _bound_marks(bounds, recording)
    for call, growth in recording.course.rows.outgrown().items():
        _bound_outgrown(bounds, recording, call, growth)
    for unbuilt in unbuilt_memory(recording):
        _bound_unbuilt(bounds, recording, unbuilt)
    return bounds


def _bound_outgrown(bounds: Bounds, recording: Recording, call: str, growth: float) -> None:
    """As if that call came round again in the steps' widest stage."""
    batch_bytes = recording.memory.activations_bytes
    for name, used in recording.phase_bytes.items():
        if batch_bytes and name.startswith(f"{call} in "):
            excess = used + (growth - 1) * recording.phase_rises[name] - (recording.tensor_peak_bytes or 0)
            bounds.stretch = max(bounds.stretch, 1 + excess / batch_bytes)


def _bound_unbuilt(bounds: Bounds, recording: Recording, unbuilt: Unbuilt) -> None:
    """The room is a rough figure, and says nothing of the blocks that it would cut up."""
    batch_bytes = recording.memory.activations_bytes
    if not batch_bytes or unbuilt.bytes <= LARGE_SHARE * batch_bytes:
        return
    bounds.stretch *= min(1 + unbuilt.bytes / batch_bytes, _MOST_FOR_UNBUILT)
    if unbuilt.bytes > LARGE_SHARE * (recording.device.budget_bytes or 0):
        bounds.gaps.append(unbuilt.cause)


def _varies_through_inner_loop(recording: Recording, loop: Loop, spread: Spread) -> bool:
    """A step's cost adds two of its micro-batches: the first, and the heaviest beside the gradients."""
    inner = (recording.spread_of(one) for one in loop.inner if one.trains and one.real_turns > loop.real_turns)
    return any(one and spread.tail.top / spread.size <= 2 * one.tail.top / one.size for one in inner)


def _bound_draws(bounds: Bounds, recording: Recording, loop: Loop, spread: Spread, full: Costs) -> None:
    draws = loop.real_turns * spread.draws_per_turn
    scale = full.size / spread.size
    beyond = (spread.tail.extreme(draws) - spread.tail.top) * scale
    own = full.spread()
    if full.has_met(spread):
        stretch = 1 + beyond / full.top
    elif not recording.request.validation:
        return
    elif own is None and len(full.draws) > 2:  # many samples even each other out
        stretch = 1 + (max(full.draws) - min(full.draws)) / full.top
    elif own and own.width < _AVERAGED * spread.width * scale:
        stretch = own.tail.extreme(loop.real_turns * own.draws_per_turn) / full.top
    else:
        stretch = (full.expected_of(spread) + beyond) / full.top
    bounds.stretch = max(bounds.stretch, min(stretch, _LOOSEST))
    if stretch > _LOOSEST:
        bounds.gaps.append(
            f"The memory of a step at {loop.where} varies at random, with no bound in sight. Cap what it draws."
        )
    elif spread.tail.count < min(ENOUGH_DRAWS, draws / 2) and not spread.tail.is_bounded:
        bounds.gaps.append(
            f"The memory of a step at {loop.where} varies at random, and only {spread.tail.count} draws were seen. "
            f"{messages.GO_FURTHER}"
        )


def _bound_marks(bounds: Bounds, recording: Recording) -> None:
    course = recording.course
    unbounded = []
    for key, mark in _unmet(recording):
        name, excess, size = mark.excess or ("", None, 1)
        loop = course.loops.get(name)
        full = loop.costs.get(True) if loop else None
        if excess == 0 or (loop and recording.spread_of(loop) and key.startswith((WIDTH, COST))):
            continue
        if excess and full and full.usual:
            needed = full.usual + excess * full.size / size
            if key.startswith(COST):  # at most, all of that turn follows the batch
                is_budget = loop and loop.is_under_budget and mark.magnitude > excess
                scale = full.usual / (mark.magnitude - excess) if is_budget else full.size / size
                needed = min(needed, mark.magnitude * scale)
            stretch = needed / full.top
            if stretch <= _LOOSEST:
                bounds.stretch = max(bounds.stretch, stretch)
                continue
        if key.startswith(WIDTH) and WITHOUT_GRADIENTS not in key and (widest := course.novelty.at_full_size.get(key)):
            # It stays a gap, since a cost can grow faster than the input.
            most = math.inf if key in recording.earlier.surprises else _LOOSEST
            bounds.stretch = max(bounds.stretch, min(mark.magnitude / widest, most))
        if excess or key not in course.light_lines:
            unbounded.append(mark.where)
    if unbounded:
        places = listed_places(list(dict.fromkeys(unbounded)))
        bounds.gaps.append(
            f"The work at {places} was met once, and could not be brought about with this size's full batches. Make it "
            "come sooner, or by the count of steps, while the size is found."
        )


def _unmet(recording: Recording) -> Iterator[tuple[str, Mark]]:
    novelty = recording.course.novelty
    yield from novelty.unproved().items()
    for key, mark in novelty.awaited.items():
        if mark.where and _lies_in_run(recording, key, mark):
            yield key, mark


def _lies_in_run(recording: Recording, key: str, mark: Mark) -> bool:
    """A scout's epochs have many more steps than the real ones, so it can meet what the real run never does."""
    course = recording.course
    is_outgrown = key.startswith(WIDTH) and key in course.novelty.at_full_size
    loops = [loop for loop in course.working_loops if loop.name in mark.positions]
    if key in recording.earlier.surprises or any(key in loop.draws for loop in loops):
        return True
    reached = [loop for loop in loops if mark.positions[loop.name].real_turns <= loop.real_turns]
    if course.reached_end and len(reached) < len(loops):
        return False
    return is_outgrown or any(loop.was_cut and loop.is_counted(mark.positions[loop.name]) for loop in reached)

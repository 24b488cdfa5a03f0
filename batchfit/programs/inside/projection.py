"""Add to a trial's peaks what its loops would have piled up, had they not been shortened."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from batchfit.memory.pile_run import PileShape
from batchfit.programs import piles
from batchfit.programs.inside.loops import Loop
from batchfit.programs.records import Learned, Order, Pile


@dataclass
class Projection:
    phase_bytes: dict[str, int]
    missing_bytes: dict[str, int] = field(default_factory=dict)  # by the loop's place in the code
    pile_bytes: int = 0  # in the real run
    largest: tuple[Loop, PileShape] | None = None
    endless: dict[str, int] = field(default_factory=dict)  # bytes a step, of loops whose end is unknown


def project(
    loops: Iterable[Loop], phase_bytes: dict[str, int], order: Order, learned: Learned, noise_bytes: int
) -> Projection:
    """Also tells ``learned`` what the scout finds of the loops."""
    working = [loop for loop in loops if loop.works]
    for loop in working if order.scouts else ():
        if _is_limited_by_steps(loop) and learned.reached_end:
            learned.never_cut.add(loop.name)  # it would only make more, and shorter, epochs
        elif passes := _passes_in_run(loop, working, learned.reached_end):
            learned.passes[loop.name] = passes
        first, *later = (levels.length or math.inf for levels in loop.passes)
        if not loop.trains and first < max(later, default=0):
            learned.opens_briefly.add(loop.name)
        if not any(other.driver is loop for other in working) and (pile := piles.find_pile(loop.passes, noise_bytes)):
            learned.piles[loop.name] = replace(pile, holder=loop.holder or "")
    found = learned.piles
    projection = Projection(dict(phase_bytes))
    for loop in working:
        counted_inside = any(found[inner.name].grows_over_run for inner in loop.inner if inner.name in found)
        if loop.name in found and not counted_inside:
            passes = order.learned.passes.get(loop.name) or _passes_in_run(loop, working, learned.reached_end)
            _add(projection, loop, piles.with_lifetime(found[loop.name], loop.passes), passes, learned.reached_end)
    return projection


def _add(projection: Projection, loop: Loop, pile: Pile, passes: int | None, reached_end: bool) -> None:
    turns, length = None, max(levels.length or 0 for levels in loop.passes)
    if loop.driver and loop.driver.current:
        turns = (loop.driver.current.length or 0) * len(loop.driver.passes) * loop.turns // max(1, loop.driver.turns)
    elif reached_end and _is_limited_by_steps(loop):
        turns = loop.turns
    elif passes and length:
        turns = passes * length
    if pile.span is None and (not length or pile.grows_over_run) and not turns:
        projection.endless[loop.where] = int(max(map(piles.rate_of, loop.passes)))
    missing, phases = piles.missing_bytes(pile, loop.passes, turns), projection.phase_bytes
    real_turns = turns if pile.grows_over_run and turns else min(filter(None, (pile.span, length)), default=0)
    rate = piles.rate_of(max(loop.passes, key=lambda levels: len(levels.full_rises)))
    if rate * real_turns > projection.pile_bytes / 2:
        is_counted_in_steps = pile.span or (pile.grows_over_run and (loop.driver or _is_limited_by_steps(loop)))
        shape = PileShape(
            real_turns,
            loop.traced_turns or loop.full_turns,
            not is_counted_in_steps,
            rate,
            piles.join_factor(pile, loop.passes),
            pile.grows_over_run,
        )
        projection.largest = loop, shape
    projection.pile_bytes += int(rate * real_turns)
    is_everywhere = pile.outlives_pass and (len(loop.passes) > 1 or not reached_end)
    around = tuple(f" in {name}" for levels in loop.passes for name in (loop.name, *levels.held_in))
    for name in phases:
        phases[name] += missing * (is_everywhere or name.endswith(around))
    if peak := max(levels.join_peak_bytes for levels in loop.passes):
        phases[f"joining the pile of {loop.name}"] = peak + int(missing * (1 + piles.join_factor(pile, loop.passes)))
    if missing:
        projection.missing_bytes[loop.where] = missing


def _is_limited_by_steps(loop: Loop) -> bool:
    """The program left its last pass early, and no other."""
    run = loop.current
    if loop.is_range or not loop.trains or run is None or run.was_exhausted or run.index + 1 == run.length:
        return False
    return len({levels.length for levels in loop.passes[:-1]} - {run.length}) == 0


def _passes_in_run(loop: Loop, loops: list[Loop], reached_end: bool) -> int | None:
    around = [outer.current for outer in loops if loop in outer.inner and outer.current and outer.current.is_open]
    if not reached_end and not around:
        return None
    still_to_come = 0 if reached_end else max((run.length or 0) - run.index - 1 for run in around)
    return len(loop.passes) + loop.skipped_passes + still_to_come

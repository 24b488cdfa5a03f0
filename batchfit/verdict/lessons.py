"""What a fast-forwarded trial hands on to later ones."""

import math
from dataclasses import replace

from batchfit.recording import piles
from batchfit.recording.learned import Learned, Mark, Pile
from batchfit.recording.loops import Course, Loop
from batchfit.recording.novelty import MEMORY
from batchfit.recording.real_length import has_outwalked_real_run
from batchfit.recording.recording import Recording
from batchfit.verdict.unbuilt import cached_by_shape


def lessons_of(recording: Recording) -> Learned:
    course = recording.course
    learned = Learned(
        device=recording.device.name.partition(":")[0] if recording.device.name and recording.work else None,
        reached_end=course.reached_end,
        has_grown=course.records > 0,
        lacked_time=course.lacked_time,
        draws={loop.name: loop.draws for loop in course.working_loops if _varies(loop)},
        compiles=recording.compilations > 0,
        has_optimizer=recording.optimizer_steps > 0,
        cached_bytes=cached_by_shape(recording),
        marks=course.novelty.marks_to_hand_on(),
        surprises=_surprises(recording),
        piles=piles_of(recording),
        never_lightened={loop.name for loop in course.working_loops if loop.keeps_batches},
        unrolled=course.unrolled,
        holding_graphs={loop.name for loop in course.working_loops if loop.holds_graphs},
    )
    for name in learned.piles:  # which are built or computed, and need no visit
        learned.marks.pop(MEMORY + name, None)
    if not recording.request.scouts:
        learned.widths = course.novelty.widths()
        return learned
    for loop in course.working_loops:
        if False in loop.costs and (spread := loop.costs[False].spread()):
            learned.spreads[loop.name] = spread
        if is_limited_by_steps(loop) and course.reached_end:
            if not loop.counts and not loop.driver:
                learned.never_cut.add(loop.name)  # it would only make more, and shorter, epochs
        elif passes := passes_in_run(loop, course):
            learned.passes[loop.name] = passes
        if loop.ramp.is_left_behind:
            learned.never_cut.add(loop.name)
        if has_outwalked_real_run(recording, loop):
            learned.walked_briefly.add(loop.name)
        if loop.is_range:
            learned.lengths[loop.name] = max(levels.length or 0 for levels in loop.passes)
        first, *later = (levels.length or math.inf for levels in loop.passes)
        if not loop.trains and first < max(later, default=0):
            learned.opens_briefly.add(loop.name)
    return learned


def _surprises(recording: Recording) -> dict[str, Mark]:
    """None where widths are drawn at random: those are extrapolated, and would not come again."""
    if recording.notes.stretch > 1 or any(map(recording.spread_of, recording.course.working_loops)):
        return {}
    novelty = recording.course.novelty
    return {key: novelty.marks[key] for key in novelty.surprises(recording.earlier.widths)}


def _varies(loop: Loop) -> bool:
    costs = loop.costs.get(False)
    if costs is None:  # its turns take batches from other loops
        return bool(loop.draws)
    return len(costs.draws) > 1 or costs.top > (costs.usual or 0)


def piles_of(recording: Recording) -> dict[str, Pile]:
    """By loop. Only a scout walks far enough to see a pile's shape."""
    found = dict(recording.course.piles)
    if not recording.request.scouts:
        return found
    working = recording.course.working_loops
    for loop in working:
        if any(other.driver is loop for other in working):
            continue
        if pile := piles.find_pile(loop.passes, recording.device.pile_noise_bytes):
            found[loop.name] = replace(pile, holder=loop.holder or "")
    return found


def is_limited_by_steps(loop: Loop) -> bool:
    """The program left its last pass early, and no other."""
    run = loop.current
    if loop.is_range or not loop.trains or run is None or run.was_exhausted or run.at_end:
        return False
    return all(levels.length == run.length for levels in loop.passes[:-1])


def passes_in_run(loop: Loop, course: Course) -> int | None:
    so_far = loop.real_pass_number + 1
    if course.reached_end:
        return so_far
    around = [outer.open_pass for outer in course.working_loops if loop in outer.inner and outer.open_pass]
    return so_far + max((run.length or 0) - run.index - 1 for run in around) if around else None

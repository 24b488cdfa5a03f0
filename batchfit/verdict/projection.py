"""A trial's peaks as the real run would have them: with full queues, and all that its loops would have piled up."""

from dataclasses import dataclass, field, replace

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.memory.pile_run import PileShape
from batchfit.recording import piles
from batchfit.recording.learned import Pile
from batchfit.recording.loops import Loop
from batchfit.recording.recording import SMALL_BATCHES, Recording
from batchfit.verdict.lessons import is_limited_by_steps, passes_in_run, piles_of
from batchfit.verdict.queues import claims

LARGE_SHARE = 0.01  # of the budget; a smaller pile is lost in the margin, so it needs neither replays nor a warning
_AFTER_RUNNING_OUT = 0.85  # of what might just fit; a validation that gets to its end then shows the limit


@dataclass
class Projection:
    phase_bytes: dict[str, int]
    measured_peak_bytes: int | None  # reserved, without what was computed of piles
    piled_bytes: dict[str, int] = field(default_factory=dict)  # of each phase, what no smaller batch would save
    missing_bytes: dict[str, int] = field(default_factory=dict)  # what was not built, by the loop's place in the code
    pile_bytes: int = 0  # in the real run
    fixed_pile_bytes: int = 0  # of that, what is the same at any size
    is_piling: bool = False
    largest: tuple[Loop, PileShape] | None = None
    endless: dict[str, int] = field(default_factory=dict)  # bytes a step, of loops whose end is unknown

    @property
    def tensor_peak_bytes(self) -> int:
        return max(self.phase_bytes.values(), default=0)

    @property
    def peak_bytes(self) -> int | None:
        if self.missing_bytes:
            return max(self.measured_peak_bytes or 0, self.tensor_peak_bytes)
        return self.measured_peak_bytes


def project(recording: Recording) -> Projection:
    projection = Projection(dict(recording.phase_bytes), recording.peak_bytes)
    queued = claims(recording).all_bytes
    if recording.device.is_host and queued and recording.peak_bytes:
        # They add to the memory that is really used, not to what the process has merely mapped.
        with_queues = recording.peak_bytes - recording.device.unused_bytes + queued
        projection.phase_bytes["full queues"] = with_queues
        projection.measured_peak_bytes = max(recording.peak_bytes, with_queues)

    found = piles_of(recording)
    for loop in recording.course.working_loops:
        is_counted_inside = any(found[inner.name].grows_over_run for inner in loop.inner if inner.name in found)
        is_counted_beside = loop.leader is not None and loop.leader.name in found
        if loop.name in found and not is_counted_inside and not is_counted_beside:
            _add_pile(projection, recording, loop, _as_far_as_seen(found[loop.name], recording, loop))
    projection.is_piling = projection.pile_bytes > LARGE_SHARE * (recording.device.budget_bytes or 0)

    for name, used in projection.phase_bytes.items():
        if SMALL_BATCHES in name:  # these would bend the lines that the search draws, as they mix two sizes
            projection.piled_bytes[name] = used
        elif projection.fixed_pile_bytes:
            projection.piled_bytes[name] = used - recording.unpiled_phase_bytes.get(name, 0)
    return projection


def size_after_running_out(recording: Recording, projection: Projection, failure: Failure | None) -> int | None:
    """If a validation met inputs that are wider than any before, or had its pile unfinished. None if neither."""
    ran_out = failure and failure.outcome is Outcome.OUT_OF_MEMORY and failure.traceback
    widening = max(recording.course.novelty.surprises(recording.earlier.widths).values(), default=1.0)
    if not (ran_out and recording.request.validation and (projection.is_piling or widening > 1)):
        return None
    share = _share_beside_rest_of_pile(recording, projection) if projection.is_piling else 1.0
    return int(_AFTER_RUNNING_OUT * share / widening * recording.request.size) or None


def _share_beside_rest_of_pile(recording: Recording, projection: Projection) -> float:
    """Of the size. The steps, with their waste, must make the room."""
    memory = recording.memory
    fixed = memory.weights_bytes + memory.gradients_bytes + (memory.optimizer_bytes or 0) + projection.fixed_pile_bytes
    room = (recording.device.cap_bytes or 0) - fixed
    return room / (room + sum(projection.missing_bytes.values())) if room > 0 else 0.0


def _as_far_as_seen(pile: Pile, recording: Recording, loop: Loop) -> Pile:
    """One pass of generating or evaluating shows no growth over the run, unless the last step still has its pile.

    With the run's end unseen, nothing is validated.
    """
    if recording.optimizer_steps and not loop.trains and len(loop.passes) == pile.first_pass + 1:
        levels = loop.passes[-1]
        has_seen_end = recording.course.reached_end or recording.earlier.reached_end
        was_let_go = any(step.tensor_bytes < levels.before + levels.held_bytes / 2 for step in recording.steps[-1:])
        if was_let_go or not has_seen_end:
            pile = replace(pile, grows_over_run=False)
    return piles.with_lifetime(pile, loop.passes)


def _add_pile(projection: Projection, recording: Recording, loop: Loop, pile: Pile) -> None:
    length = max(levels.length or 0 for levels in loop.passes)
    turns = _turns_in_run(recording, loop, length)
    if pile.span is None and (not length or pile.grows_over_run) and not turns:
        projection.endless[loop.where] = int(max(map(piles.rate_of, loop.passes)))

    piling_turns = turns if pile.grows_over_run and turns else min(filter(None, (pile.span, length)), default=0)
    measured = max(loop.passes, key=lambda levels: len(levels.full_rises))
    if pile.span is None:
        piling_turns = max(0, piling_turns - measured.first_turn)
    rate = piles.rate_of(measured)
    join_factor = piles.join_factor(pile, loop.passes)
    # Then larger batches make a larger pile. One over the whole data is the same at any size.
    is_counted_in_steps = pile.span or (pile.grows_over_run and (loop.driver or is_limited_by_steps(loop)))
    if not recording.request.scouts and length == recording.earlier.lengths.get(loop.name):
        is_counted_in_steps = True
    if not is_counted_in_steps:
        projection.fixed_pile_bytes += int(rate * piling_turns)
    if rate * piling_turns > projection.pile_bytes / 2:
        traced_turns = loop.traced_turns or loop.full_turns
        shape = PileShape(piling_turns, traced_turns, not is_counted_in_steps, rate, join_factor, pile.grows_over_run)
        projection.largest = loop, shape
    projection.pile_bytes += int(rate * piling_turns)

    missing = piles.missing_bytes(pile, loop.passes, turns)
    is_everywhere = pile.outlives_pass and (len(loop.passes) > 1 or not recording.course.reached_end)
    around = tuple(f" in {name}" for levels in loop.passes for name in (loop.name, *levels.held_in))
    for name in projection.phase_bytes:
        if is_everywhere or name.endswith(around):
            projection.phase_bytes[name] += missing
    if peak := max(levels.join_peak_bytes for levels in loop.passes):
        projection.phase_bytes[f"joining the pile of {loop.name}"] = peak + int(missing * (1 + join_factor))
    if missing:
        projection.missing_bytes[loop.where] = missing


def _turns_in_run(recording: Recording, loop: Loop, length: int) -> int | None:
    driver = loop.driver
    if driver and driver.current:
        driving_passes = passes_in_run(driver, recording.course) or len(driver.passes)
        return (driver.current.length or 0) * driving_passes * loop.turns // max(1, driver.turns)
    if recording.course.reached_end and is_limited_by_steps(loop):
        return loop.real_turns
    passes = recording.earlier.passes.get(loop.name) or passes_in_run(loop, recording.course)
    return passes * length if passes and length else None

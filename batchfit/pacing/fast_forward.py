"""Where a trial spends full batches, where it walks on with small ones, and where it jumps ahead.

The scout walks a thousand steps and then jumps from stop to stop, marking all that is new. Later trials jump to the
marks by the program's own counts, and serve full batches around them. Where it has none they walk, and a validation
then also looks for itself, since only it has the real number of steps in an epoch.
"""

import math
from typing import NamedTuple

from batchfit.pacing import data_ends, marks, stops
from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording import piles
from batchfit.recording.loops import ORDINARY, SCOUT_RUSH, SMALL, WHOLE_RUN, Loop, Pass
from batchfit.recording.real_length import HIGH_GUESS, LOW_GUESS, has_outwalked_real_run
from batchfit.recording.recording import Recording

_TRAINING_WALK, _OTHER_WALK, _LONGEST_WALK = 1030, 260, 10_030  # steps; just past the intervals that people choose
# Of the trial's time, by when each must be over, so that the run's end is still reached.
_WALK_SHARE, _FILL_SHARE, _MARK_SHARE, _PILE_SHARE = 0.4, 0.6, 0.75, 0.9
_RUSH = 2  # turns of a pass that is cut short; the second meets what the first has left alive
_PILE_WALK = 48  # turns that the scout takes in every loop, to see the shape of a pile
_PILE_TURNS = 16  # at full size, from which a pile's rate is taken
_MOST_DRAWS = 1000  # with small batches, from which the tail of a random cost is extrapolated
_FULL_DRAWS = 60  # enough for a spread and a rough tail
_QUICK_PILE_SECONDS = 3.0  # a probe builds such a pile, which is cheaper than a validation that fails on it
_SMALL_PILE = 0.005  # of the budget; a smaller pile is only computed
_NOT_WORTH_SKIPPING_SECONDS = 0.5  # a jump can miss something, so it must save more than this
_MOST_EPOCHS = 500  # a longer range around other loops counts steps
_FINISHING = "it is finishing a step"
_TAKEN_AHEAD = "the batches that were taken ahead must be full as the pass ends"


class NextBatch(NamedTuple):
    kind: int
    reason: str
    cuts_pass: bool = False
    skipped: int = 0  # turns before it


class NextIndex(NamedTuple):
    value: int
    reason: str


def next_batch(recording: Recording, run: Pass, time: TimeSpent) -> NextBatch:
    """Of a loader. Those that are zipped together get batches of one size."""
    choice = _own_batch(recording, run, time)
    leading = run.loop.leader.current if run.loop.leader else None
    if not leading or not leading.kinds:
        return choice
    if leading.kinds[-1] == SMALL and run.loop.can_lighten:
        return NextBatch(
            SMALL, "it goes in step with a loader that has small batches", choice.cuts_pass, choice.skipped
        )
    return choice._replace(kind=max(choice.kind, ORDINARY))


def next_index(recording: Recording, run: Pass, time: TimeSpent) -> NextIndex:
    """Of a range, whose turns cannot be made smaller, but can be left out."""
    loop = run.loop
    following = run.index + 1
    driven = [other for other in driven_by(recording, loop) if other.open_pass]  # one may have replaced another
    has_epochs = has_epochs_in(recording, run)
    if not run.works or following - run.landed_at < (1 if has_epochs else 3) or loop.is_being_read:
        return NextIndex(following, "it has only just got here")
    if loop.driver:
        return NextIndex(following, "it goes in step with another loop")
    if reason := _need_for_next_turn(recording, run, time):
        return NextIndex(following, reason)
    is_first_pass_of_validation = recording.request.validation and run.number == 0
    if loop.shows_data_only_in_turns and is_first_pass_of_validation and time.has_overtime(_PILE_SHARE):
        return NextIndex(following, "only its own turns show its data")
    if run.length is None and not loop.counts:
        return NextIndex(following, "it counts nothing that could be moved on")
    stride = _stride(recording, run, has_epochs, time)
    if stride <= 1:
        return NextIndex(following, "there is time for every turn")
    if any(inner.fills_run for inner in loop.inner):
        return NextIndex(following, "a loop inside it builds its pile")
    if reason := _need_for_full_batches(recording, [loop, *driven], [loop, *driven], time):
        return NextIndex(following, reason)
    is_cheap = recording.request.scouts or any(other.can_lighten for other in driven)
    may_explore = is_cheap or _was_walked_too_briefly(recording, run)
    if not has_epochs and (reason := _reason_to_walk(recording, run, time, may_explore, is_cheap)):
        return NextIndex(following, reason)

    ahead = []
    if run.length:
        ahead.append(stops.Stop(run.length - 1 - following, "nothing new is expected before its end"))
    if has_epochs:
        ahead.append(stops.Stop(int(stride) - 1, "there is no time for every epoch"))
    if stop := stops.nearest(recording, run, time, has_epochs):
        ahead.append(stop)
    if time.is_before(_FILL_SHARE) or (run.data_ended_at is None and time.has_overtime(_MARK_SHARE)):
        ahead += data_ends.stops_of(recording, run)
    distance, reason = min(ahead, default=stops.Stop(0, "its end is not known"))
    return NextIndex(following + (max(0, distance) if has_epochs else _turns_to_skip(loop, distance)), reason)


def has_epochs_in(recording: Recording, run: Pass) -> bool:
    inner = {loop for loop in run.loop.inner if loop.driver not in (run.loop, *run.loop.inner)}
    has_only_ranges = all(loop.is_range for loop in inner)
    if has_only_ranges and 0 < recording.optimizer_steps <= run.loop.turns:
        return False  # they are its micro-batches
    if run.length is None:
        return any(loop.trains and not loop.is_range for loop in inner)
    return bool(inner) and run.length <= _MOST_EPOCHS


def pile_goal(recording: Recording, run: Pass, time: TimeSpent) -> int | None:
    """The turns for which this pass builds its pile. None until a few full batches have shown how fast it grows."""
    loop = run.loop
    if not _builds_pile(recording, run):
        return None
    if loop.fills_run:
        return WHOLE_RUN if time.has_overtime(_MARK_SHARE) else 0
    wanted = max(_PILE_TURNS, 5 * loop.turns_per_step)  # replays need three steps that are alike
    is_ending = run.index + 2 == run.length and _fills_whole_run(recording, run, time)
    has_just_begun = run.index - run.levels.first_turn < 4 * wanted + loop.lag
    if len(run.levels.full_rises) < wanted and has_just_begun and not is_ending:
        return None
    if not time.is_before(_PILE_SHARE):
        return 0
    if loop.fills_until is not None:
        return loop.fills_until
    span = recording.course.piles[loop.name].span
    turns = min(filter(None, (span and span + run.index, run.length)), default=0)
    matters = piles.rate_of(run.levels) * turns > _SMALL_PILE * (recording.device.budget_bytes or 0)
    seconds = (turns - run.index) * sum(loop.full_seconds) / max(1, len(loop.full_seconds))
    if _fills_whole_run(recording, run, time):
        return WHOLE_RUN
    is_affordable = seconds < (_FILL_SHARE * time.left if recording.request.validation else _QUICK_PILE_SECONDS)
    is_affordable &= not recording.request.scouts
    return turns if matters and is_affordable else 0


def _fills_whole_run(recording: Recording, run: Pass, time: TimeSpent) -> bool:
    """Whether a pile that spans the passes is built in all of them."""
    loop = run.loop
    if not recording.must_build_whole_pile(loop):
        return False
    seconds = _turns_left_in_run(recording, run) * min(loop.full_seconds, default=0)
    return time._replace(seconds=time.seconds + seconds).has_overtime(_WALK_SHARE)


def _turns_left_in_run(recording: Recording, run: Pass) -> float:
    loop = run.loop
    if loop.driver and (driving := loop.driver.open_pass):
        return min([driving.turns_left, *loop.driver.turns_until_ends()])
    if run.length and (passes := recording.earlier.passes.get(loop.name)):
        return passes * run.length - loop.real_turns
    return max(filter(math.isfinite, loop.turns_until_ends()), default=math.inf)


def driven_by(recording: Recording, loop: Loop) -> list[Loop]:
    return [other for other in recording.course.loops.values() if other.driver is loop]


def is_past_usual_walk(loop: Loop) -> bool:
    """From here on, only a sign in the program's text keeps a trial walking."""
    return loop.trains and _TRAINING_WALK <= loop.steps < _LONGEST_WALK


def _own_batch(recording: Recording, run: Pass, time: TimeSpent) -> NextBatch:
    loop = run.loop
    if not loop.works or run.idle > loop.lag:
        return NextBatch(ORDINARY, "no model is running on it")
    may_prove = not _is_check_before_pile(recording, run)
    if may_prove and _is_ready_for_worst(recording, run):
        return NextBatch(loop.worst_left[0], "something new calls for a proof")
    if may_prove and loop.is_replaying:
        return NextBatch(0, "a costly draw is made again")
    marked = marks.batch_called_for(recording, run)
    if may_prove and not recording.request.scouts and stops.is_near(recording, run):
        marked = 0 if loop.worst_count else ORDINARY
    if marked is not None and marked >= 0:
        return NextBatch(marked, "an earlier trial met something new here")
    together = [loop, *(other for other in recording.course.loops.values() if other.leader is loop)]
    piling = [loop, *_loops_over_its_steps(recording, loop)]
    if reason := _need_for_full_batches(recording, together if may_prove else [], piling, time):
        return NextBatch(ORDINARY, reason)
    if loop.driver and loop.driver.draws_left and loop.driver.has_several_loaders:
        return NextBatch(ORDINARY, "the draw that chooses a loader is made again only after a full batch")

    if data_ends.is_due(recording, run):
        return NextBatch(ORDINARY, "the steps that were left out have used it up", cuts_pass=True)
    walking = _reason_to_go_on(recording, run, time)
    # What the last batch leaves behind is alive in whatever follows the pass.
    ends_full = run.has_full_turn or marks.follows_pass(recording, run)
    # Growth that a tiny batch rounds away, such as a share of added rows, shows only in a full one.
    ends_full |= not recording.request.scouts and stops.is_among_last_passes(recording, run)
    if not walking and not _ends_step(run) and not loop.holds_graphs:  # which is cut only between its steps
        if ends_full and _turns_until_step_ends(run) <= loop.lag:
            return NextBatch(ORDINARY, _TAKEN_AHEAD)
        walking = _FINISHING
    if not walking and (stop := stops.nearest(recording, run, time)):
        skipped = _turns_to_skip(loop, stop.distance)
        is_small = marked is None and all(one.can_lighten for one in together) and stop.reason == stops.LANDMARK
        return NextBatch(SMALL if is_small else ORDINARY, stop.reason, skipped=skipped)
    cuts = not walking
    reason = walking or _reason_to_cut(recording, time)
    if cuts and ends_full and SMALL in run.latest(loop.lag):
        return NextBatch(ORDINARY, _TAKEN_AHEAD)
    # A count of steps can end the run in the middle of a pass.
    is_counted_out = any(0 <= turns <= 1 + stops.lead_in(loop) for turns in loop.turns_until_ends())
    nears_end = run.turns_left <= 1 + loop.lag or is_counted_out
    may_be_small = marked is None and all(one.can_lighten for one in together)
    is_small = may_be_small and not (ends_full and (cuts or nears_end))
    skipped = run.length - run.index - 2 if cuts and run.length else 0
    return NextBatch(SMALL if is_small else ORDINARY, reason, cuts, skipped)


def _loops_over_its_steps(recording: Recording, loop: Loop) -> list[Loop]:
    """Where a loop over micro-batches takes from the loader, the gradients can hide a pile from all but this one."""
    if loop.name in recording.course.piles:
        return []
    return [outer for outer in recording.course.loops.values() if loop.driver in outer.inner and outer.open_pass]


def _turns_to_skip(loop: Loop, distance: int) -> int:
    """Whole steps, so that the program's own count of micro-batches stays in step."""
    return max(0, distance - stops.lead_in(loop)) // loop.turns_per_step * loop.turns_per_step


def _is_last(run: Pass) -> bool:
    return run.index + 2 == run.length


def _turns_until_step_ends(run: Pass) -> int:
    return -(run.index + 2) % run.loop.turns_per_step


def _ends_step(run: Pass) -> bool:
    return _turns_until_step_ends(run) == 0 or _is_last(run)


def _is_ready_for_worst(recording: Recording, run: Pass) -> bool:
    """It comes last in its step, after full batches."""
    loop = run.loop
    if not loop.worst_left or not _ends_step(run) or run.index + 1 < loop.lag or not run.is_full:
        return False
    # Replays put the worst batch anywhere beside a pile, but only the real last one shows what an epoch leaves.
    ends_pile = _is_last(run) and loop.name in recording.course.piles and any(kind >= 0 for kind in run.kinds)
    return not (ends_pile and recording.request.validation)


def _is_check_before_pile(recording: Recording, run: Pass) -> bool:
    """A worst batch in a sanity check would leave large blocks, in which the pile packs too well."""
    is_check = run.number == 0 and run.loop.name in recording.earlier.opens_briefly
    return is_check and bool(recording.course.piles) and recording.request.validation


def _need_for_full_batches(recording: Recording, proving: list[Loop], piling: list[Loop], time: TimeSpent) -> str:
    if any(loop.is_proving for loop in proving):
        return "a proof is under way"
    if any(loop.current and _builds_pile(recording, loop.current) for loop in piling):
        return "it builds its pile"
    if recording.request.validation and time.has_overtime(_WALK_SHARE):
        for loop in proving:
            spread = recording.spread_of(loop)
            full = loop.costs.get(True)
            if spread and full and not full.has_met(spread) and loop.full_turns < _FULL_DRAWS:
                return "its cost is random, and small batches do not show how"
    return ""


def _builds_pile(recording: Recording, run: Pass) -> bool:
    return recording.course.piles_up(run) and not run.loop.has_filled


def _need_for_next_turn(recording: Recording, run: Pass, time: TimeSpent) -> str:
    if run.loop.name in recording.earlier.never_cut:
        return "the program needs every turn of it"
    if run.open_turns and time.has_overtime(_PILE_SHARE):
        return "its latest turns await their backward pass"
    if run.loop.is_range and run.is_rising:
        return "each turn builds on the one before, as in generating text"
    if run.loop.ramp.is_in_doubt(run.loop.turns):
        return "its cost was rising, and has not followed the jumps"
    return ""


def _reason_to_go_on(recording: Recording, run: Pass, time: TimeSpent) -> str:
    """Why a loader's pass is not cut with its next batch."""
    loop = run.loop
    scouts = recording.request.scouts
    if _is_last(run):
        return _FINISHING
    if reason := _need_for_next_turn(recording, run, time):
        return reason
    if loop.driver or loop.leader:
        return "it goes in step with another loop"
    least_turns = SCOUT_RUSH if scouts else _RUSH if loop.can_lighten else 1
    if run.index + 2 < least_turns + loop.lag or not run.works or loop.is_being_read:
        return "the pass has only begun"
    return _reason_to_walk(recording, run, time, scouts or loop.can_lighten, has_cheap_way_to_marks=True)


def _reason_to_cut(recording: Recording, time: TimeSpent) -> str:
    request = recording.request
    explores = request.scouts or request.validation
    if not time.is_before(_WALK_SHARE if explores else _MARK_SHARE):
        return "the trial's time is running out, and the run's end is still to be seen"
    return "its proof is done, and nothing new is expected in the rest of it"


def _reason_to_walk(
    recording: Recording, run: Pass, time: TimeSpent, may_explore: bool, has_cheap_way_to_marks: bool
) -> str:
    request = recording.request
    loop = run.loop
    if request.scouts and time.has_overtime(_WALK_SHARE):
        if loop.steps < _PILE_WALK:
            return "the scout looks for a pile"
        if any(map(_lacks_draws, (loop, *(inner for inner in loop.inner if inner.trains)))):
            return "its cost is random, and the top of it has yet to recur"
    if time.has_overtime(_MARK_SHARE) and _follows_late_pile(recording, run):
        return "memory has begun to pile up"
    if not time.is_before(_MARK_SHARE):
        return ""
    is_unexplored = not (loop.driver or loop).counts or loop.name in recording.earlier.walked_briefly
    explores = request.scouts or (request.validation and is_unexplored)
    if may_explore and explores and time.is_before(_WALK_SHARE) and (reason := _reason_to_explore(recording, loop)):
        return reason
    if marks.lies_ahead(recording, run, has_cheap_way_to_marks):
        return "an earlier trial met something new further on"
    return ""


def _follows_late_pile(recording: Recording, run: Pass) -> bool:
    """Every trial must see it begin, and the scout also whether it stops growing."""
    if not recording.request.scouts:
        return piles.has_late_streak(run.levels)
    if run.levels.first_turn:
        return len(run.levels.rises) < _OTHER_WALK
    return piles.may_begin(run.loop.passes, recording.device.pile_noise_bytes)


def _was_walked_too_briefly(recording: Recording, run: Pass) -> bool:
    """The scout took this range to get shorter with larger batches, and it has not."""
    earlier = recording.earlier
    return run.loop.name in earlier.walked_briefly and run.length == earlier.lengths.get(run.loop.name)


def _reason_to_explore(recording: Recording, loop: Loop) -> str:
    course = recording.course
    if recording.request.scouts and _has_walked_enough(recording, loop):
        return ""  # the validation walks the real number of steps
    walks_evaluation = recording.request.scouts or loop.name in recording.earlier.walked_briefly
    is_early = loop.steps < _TRAINING_WALK if loop.trains else walks_evaluation and loop.turns < _OTHER_WALK
    if is_early:
        return "it looks for work that comes every so many steps"
    if not is_past_usual_walk(loop):
        return ""
    if course.has_waiting_branch:
        return "a branch in the loop has yet to be taken"
    return ""


def _has_walked_enough(recording: Recording, loop: Loop) -> bool:
    """For a longer walk to tell no more than the validation's. Only a scout sees where a pile stops growing."""
    if loop.driver or loop.leader or loop.generators or loop.spread:
        return False
    keeps_rising = loop.level_proofs > 1  # under accumulation, the optimizer's state makes the first
    may_pile = keeps_rising or piles.pile_so_far(loop.passes[0])
    return has_outwalked_real_run(recording, loop, HIGH_GUESS if may_pile else LOW_GUESS)


def _lacks_draws(loop: Loop) -> bool:
    if loop.spread:
        tail = loop.spread.tail
        return not tail.is_bounded and tail.count < _MOST_DRAWS and loop.turns < _LONGEST_WALK
    # It has changed with a draw, but too seldom to tell how.
    changes = len(loop.costs[False].draws) if False in loop.costs else 0
    return (
        bool(loop.generators) and 2 < changes < _FULL_DRAWS and loop.steps < _TRAINING_WALK and not loop.skipped_turns
    )


def _stride(recording: Recording, run: Pass, has_epochs: bool, time: TimeSpent) -> float:
    """How far apart the turns must be for the rest of the range to fit the time."""
    loop = run.loop
    following = run.index + 1
    if run.length is None:
        return 1 if has_epochs else math.inf
    seconds_needed = (run.length - following) * min(loop.full_seconds, default=0.0)
    if has_epochs:
        return math.ceil(seconds_needed / max(_FILL_SHARE * time.left, 1e-9)) if following > 1 else 1
    if not (recording.request.scouts or recording.request.validation):
        return math.inf  # a probe only measures
    return 1 if seconds_needed < _NOT_WORTH_SKIPPING_SECONDS and loop.turns < _LONGEST_WALK else math.inf

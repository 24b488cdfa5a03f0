"""How a trial gets back to where an earlier one met something new.

Which count an event follows is unknown: a pass's index, a loop's turns, the optimizer's steps or the epochs. So each
is tried.
"""

from batchfit.recording.learned import Mark
from batchfit.recording.loops import ORDINARY, Pass
from batchfit.recording.recording import Recording


def lies_ahead(recording: Recording, run: Pass, is_cheap: bool) -> bool:
    """Whether walking on through this pass leads to a mark. ``is_cheap`` says that its turns can be small."""
    loop = run.loop
    reach = loop.lag + 2
    for mark, at in recording.course.awaited_in(loop):
        was_jumped_to = at.index > at.turns
        distances = [distance for distance in run.distances_to(at) if distance >= -loop.turns_per_step]
        if any(distance < run.turns_left or at.real_turns > at.turns for distance in distances):
            continue  # the program's own count leads there, with no walk
        if (
            is_cheap
            and not was_jumped_to
            and not at.at_end
            and _is_its_pass(recording, run, mark)
            and run.index < at.index + reach
        ):
            return True
        # A jump to its index comes first. If that does not bring it, the program counts its steps itself.
        can_jump = not is_cheap and loop.furthest_index <= at.index + reach and at.index < (run.length or 0)
        is_ahead = loop.turns <= at.turns + reach or (loop.trains and recording.optimizer_steps <= mark.steps)
        if is_ahead and not can_jump and loop.is_counted(at):
            return True
    return False


def batch_called_for(recording: Recording, run: Pass) -> int | None:
    """For the next turn: the worst batch on a mark's own turn, and ordinary ones around it."""
    loop = run.loop
    found = None
    for mark, at in recording.course.awaited_in(loop):
        if at.at_end:
            continue
        distances = [at.turns - loop.turns - 1]
        if _is_its_pass(recording, run, mark) or loop.furthest_index <= at.index + 1:
            distances.append(at.index - run.index - 1)
        if loop.worst_count and loop.lag in distances and loop.is_counted(at):
            return 0
        steps_ahead = mark.steps - recording.optimizer_steps
        is_near_in_steps = loop.trains and loop.is_counted(at) and 0 <= steps_ahead <= 1 + min(loop.lag, 1)
        if is_near_in_steps or any(-1 <= ahead <= loop.lag + 1 for ahead in distances):
            found = ORDINARY
    return found


def follows_pass(recording: Recording, run: Pass) -> bool:
    return any(at.at_end and _is_its_pass(recording, run, mark) for mark, at in recording.course.awaited_in(run.loop))


def _is_its_pass(recording: Recording, run: Pass, mark: Mark) -> bool:
    """By the epoch's own number where there is one, as a trial may have left epochs out."""
    for outer in recording.course.loops.values():
        if run.loop in outer.inner and outer.open_pass and outer is not run.loop.driver:
            at = mark.positions.get(outer.name)
            if at and at.index == outer.open_pass.index:
                return True
    return mark.positions[run.loop.name].pass_number == run.number

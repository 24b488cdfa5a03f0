"""Make a costly turn's random draws again, and try the draws that take a rare branch."""

from batchfit.programs.inside.chance import HIGHEST, LOWEST, Chance
from batchfit.recording.forced_bound import WIDEST, costliest_fair_draw, has_outgrown_bound, is_worth_seeking
from batchfit.recording.learned import Draw, States
from batchfit.recording.loops import Loop, Pass
from batchfit.recording.recording import Recording

_USUAL_TURNS = 8  # that show what a turn costs without luck


class Draws:
    """A turn that is given a draw leaves the generators as it found them, so the turns after it draw afresh."""

    def __init__(self, recording: Recording) -> None:
        self.chance = Chance()
        self._recording = recording
        self._before: dict[Loop, States] = {}
        self._set_aside: dict[Loop, States] = {}
        self._sought: set[Loop] = set()
        self._forced: dict[Loop, set[str]] = {}

    def begin_turn(self, run: Pass, is_replaying: bool, is_at_mark: bool) -> None:
        """Once its batch has been fetched."""
        loop = run.loop
        run.replayed = loop.draws_left[0] if is_replaying else _worst_luck(loop) if is_at_mark else None
        states = self.chance.states()
        if run.replayed:
            self._set_aside[loop] = {name: states[name] for name in run.replayed.states if name in states}
            self.chance.restore(run.replayed.states)
            states |= {name: run.replayed.states[name] for name in self._set_aside[loop]}
        self._before[loop] = states

    def end_turn(self, run: Pass) -> States:
        """The states, as it began, of the generators that it drew from."""
        before = self._before.pop(run.loop, {})
        drawn = {name: before[name] for name, now in self.chance.states().items() if before.get(name, now) != now}
        self.chance.restore(self._set_aside.pop(run.loop, {}))
        return drawn

    def has_untried_generators(self, loop: Loop) -> bool:
        is_innermost = not loop.is_part_of_driver and all(
            inner.is_part_of_driver and inner.driver is loop for inner in loop.inner
        )
        makes_choice = is_innermost or loop.has_several_loaders
        is_due = self._recording.request.scouts and loop.turns >= _USUAL_TURNS and makes_choice
        return is_due and not loop.generators <= self._forced.get(loop, set())

    def try_luck(self, loop: Loop, has_waiting_branch: bool) -> None:
        """``random() < p`` then holds, however small p is. A cost that varies is extrapolated instead."""
        self._forced[loop] = set(loop.generators)
        is_steady = len(loop.costs[False].draws) <= 1 if False in loop.costs else True
        words = [LOWEST, HIGHEST] if (has_waiting_branch or loop.has_several_loaders) and is_steady else [LOWEST]
        if has_waiting_branch or is_steady:
            loop.draws_left += [Draw(self.chance.forced(loop.generators, word), 0) for word in words]

    def seek_bound(self, loop: Loop) -> None:
        if not self._recording.request.scouts or loop.draws_left:
            return
        is_first = loop not in self._sought and is_worth_seeking(loop, self._recording.device.cap_bytes)
        if (is_first or has_outgrown_bound(loop)) and (fair := costliest_fair_draw(loop)):
            self._sought.add(loop)
            loop.forced = []
            ends = [self.chance.forced(loop.generators, word) for word in (LOWEST, HIGHEST)]
            loop.draws_left += [Draw(states, 0, seeks_bound=True) for states in (fair.states, *ends)]


def _worst_luck(loop: Loop) -> Draw | None:
    """What comes by the count must also meet the costliest draw, as it may in the real run."""
    by_chance = (draw for draw in loop.draws.values() if draw.cost and not draw.is_rare_by_count)
    return loop.draws.get(WIDEST) or max(by_chance, key=lambda draw: draw.cost, default=None)

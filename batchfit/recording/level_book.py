"""Keep the books of the memory that is alive between a loop's turns."""

from collections.abc import Callable

from batchfit.core.settings import MIN_STEPS
from batchfit.recording import piles
from batchfit.recording.loops import MOST_KEEPS, ORDINARY, SMALL, Keep, Loop, Pass
from batchfit.recording.novelty import MEMORY
from batchfit.recording.piles import PassLevels
from batchfit.recording.recording import Recording

# Of the budget. Each further proof for memory that stays needs twice as much of it, up to the second share.
_LEAST_LEVEL_SHARE, _MOST_LEVEL_SHARE = 0.0025, 0.02
_LEAST_KEEP_SHARE = 0.0001  # of the budget; less fills it only if it comes often enough to show as a pile
_LEAST_KEEP_GAP = 16  # turns; what is kept more often is a pile


class LevelBook:
    """What stays comes in three ways: with every turn, as a pile; with turns that the program singles out; or once."""

    def __init__(self, recording: Recording, note: Callable[[str, float], object]) -> None:
        """``note`` takes a novelty's key and magnitude."""
        self._recording = recording
        self._allocations = recording.allocations
        self._course = recording.course
        self._note = note

    def see_lifetime(self, loop: Loop, new: PassLevels) -> None:
        """As a pass begins. A scout that saw only one has taken its pile to last as long as any can."""
        if not loop.fills_run:
            return
        pile = piles.with_lifetime(self._course.piles[loop.name], [*loop.passes, new])
        if not pile.grows_over_run:
            self._course.piles[loop.name] = pile
            loop.fills_until = None
            loop.has_filled = loop.passes[-1].is_whole

    def end_turn(self, run: Pass, has_worked: bool, level: int, position: int) -> None:
        loop = run.loop
        were_small = [kind == SMALL for kind in run.latest(loop.lag + 2)]
        is_steady = len(were_small) == loop.lag + 2 and len(set(were_small)) == 1
        if keep := self._keep_by(run, level):
            self._note_keep(loop, keep)
        elif is_steady and run.level is not None and run.novelties == self._course.novelties_in_code:
            self._add_rise(run, level, were_small[0], position)
        if loop.worst_count and self._course.piles_up(run) and max(run.latest(loop.lag + 1), default=ORDINARY) >= 0:
            loop.worst_turn_ends.add(position)
        run.level = level
        if loop.inner:
            return
        scouts = self._recording.request.scouts
        if has_worked and (scouts or not any(were_small)):
            loop.lowest_level = min(level, loop.lowest_level or level)
        self._recording.piled_bytes = max(0, level - (loop.lowest_level or level))
        is_filling = any(other.fills_run for other in self._course.loops.values())  # replays then place the worst batch
        if is_steady and has_worked and not is_filling:
            self._prove_higher_level(run, level, were_small[0])
        if loop.level_proofs and not scouts and loop.name not in self._course.piles:
            # One that was lost in the noise at the scout's size, or that begins where the scout did not get.
            pile = piles.pile_so_far(run.levels)
            if pile:
                self._course.piles[loop.name] = pile

    def set_pile_goal(self, run: Pass, turns: int) -> None:
        run.loop.fills_until = turns
        run.loop.has_filled = run.index + 1 >= turns

    def note_pause(self, rise_bytes: int, peak_bytes: int) -> None:
        """Between two steps. After a pass's last item, that is where a pile is joined."""
        for loop in self._course.loops.values():
            if (run := loop.current) is None:
                continue
            if run.at_end or not run.is_open:
                usual = loop.usual_rise_bytes if run.is_open or loop.lag else 0
                run.levels.join_bytes = max(run.levels.join_bytes, rise_bytes - usual)
                run.levels.join_peak_bytes = max(run.levels.join_peak_bytes, peak_bytes)
            elif 0 < run.index <= MIN_STEPS:
                loop.usual_rise_bytes = max(loop.usual_rise_bytes, rise_bytes)

    def _add_rise(self, run: Pass, level: int, is_small: bool, position: int) -> None:
        """Turns that held their graphs share it."""
        assert run.level is not None
        run.levels.settled = run.levels.settled or run.level
        turns = run.open_turns + 1
        noise = self._recording.device.pile_noise_bytes
        for _ in range(turns):
            run.levels.add_rise(run.index, (level - run.level) // turns, is_small, noise)
            if run.levels.forget_flat_start(noise):
                self._begin_pile_anew(run.loop)
        if not is_small:
            self._trace_piling_turn(run, position)

    def _begin_pile_anew(self, loop: Loop) -> None:
        """Whatever was decided or traced of it came from turns that kept nothing."""
        if not loop.fills_run and not loop.traced_until:
            loop.fills_until = None
            loop.has_filled = False
            loop.full_turn_ends.clear()

    def _keep_by(self, run: Pass, level: int) -> Keep | None:
        """A trial goes to such turns more often than to others, so they say nothing of a pile's rate."""
        loop = run.loop
        budget = self._recording.device.budget_bytes
        if not (run.is_singled_out and budget) or run.level is None or loop.name in self._course.piles:
            return None
        if loop.keeps and loop.real_turns - loop.keeps[-1].real_turns < _LEAST_KEEP_GAP:
            return None
        kept = level - max([run.level, *(keep.level for keep in loop.keeps[-1:])])
        is_notable = kept > max(_LEAST_KEEP_SHARE * budget, self._recording.device.growth_noise_bytes)
        return Keep(loop.real_turns, kept, level) if is_notable else None

    def _note_keep(self, loop: Loop, keep: Keep) -> None:
        """A smaller size may have many more steps than the real run, so only a validation lets them fill the memory."""
        recording = self._recording
        loop.keeps.append(keep)
        has_room = 2 * (recording.tensor_peak_bytes or 0) < (recording.device.budget_bytes or 0)
        self._course.keeps += len(loop.keeps) < MOST_KEEPS and (recording.request.validation or has_room)

    def _trace_piling_turn(self, run: Pass, position: int) -> None:
        if not self._allocations.is_open or not self._course.piles_up(run):
            return
        self._allocations.piling_turn_ends.append(position)
        if not run.loop.traced_until:
            run.loop.full_turn_ends.append(position)
            if run.at_end:
                run.loop.last_turn_end = position

    def _prove_higher_level(self, run: Pass, level: int, is_small: bool) -> None:
        loop = run.loop
        budget = self._recording.device.budget_bytes
        if not budget:
            return
        proved = loop.proved_levels.setdefault(is_small, level)
        is_known_pile = self._recording.request.scouts and loop.level_proofs >= 2 and run.index > 2 * loop.lag + 3
        share = min(_MOST_LEVEL_SHARE, _LEAST_LEVEL_SHARE * 2**loop.level_proofs)
        if not is_known_pile and level - proved > share * budget:
            loop.proved_levels[is_small] = level
            loop.level_proofs += 1
            self._note(MEMORY + loop.name, 2.0 ** min(loop.level_proofs, 500))  # a float holds no more

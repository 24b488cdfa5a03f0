"""Keep the books of what each turn costs, and of the draws behind the costliest."""

import math
from collections.abc import Hashable
from dataclasses import replace

from batchfit.core.records import Phase
from batchfit.recording.costs import ANY_BATCH, NEARLY, Costs, Height
from batchfit.recording.forced_bound import WIDEST, take_forced_turn
from batchfit.recording.learned import Draw, Mark, States
from batchfit.recording.loops import SMALL, SMALL_SIZE, Loop, Pass
from batchfit.recording.novelty import COST, WIDTH
from batchfit.recording.recording import Recording

_NOTABLE = 0.02  # of the usual cost; less is no excess
_LASTING = 0.3  # of what a turn takes; a turn with new code that keeps more has made something to stay
_MOST_DRAWS = 6  # of a loop; each costs a later trial some full steps
_MOST_TRIES = 32  # turns for which a draw is held ready, since a program may draw only every so many steps
_AFTER_A_JUMP = "the costliest after a jump"  # among a loop's draws; it need not be wider than an earlier one
_RARE_BY_COUNT = "the costliest in a step that a count singles out"  # nor need this
_LOOK_EVERY = 1.25  # times as many draws, until their spread is worked out again


class CostBook:
    """A turn's cost is in bytes where the device counts them exactly, and else the elements of its models' inputs."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._course = recording.course
        self.may_replay = True  # draws that only this rank may have found would put the ranks out of step
        self._looked_at: dict[Loop, int] = {}

    def note_phase(self, kind: str, start_bytes: int, peak_bytes: int) -> None:
        for run in self._course.open_passes():
            if kind.startswith((Phase.BACKWARD, Phase.OPTIMIZER, f"whole {Phase.BACKWARD}")):
                run.height.interrupt()
            else:
                run.height.add(start_bytes, peak_bytes)

    def note_input(self, elements: int) -> None:
        for run in self._course.open_passes():
            run.input_elements += elements

    def begin_turn(self, run: Pass, weight: int | None) -> None:
        """``weight`` is that of a loader's batch."""
        run.height = Height()
        run.input_elements = 0
        run.has_other_batches = False
        run.other_loaders.clear()
        run.has_opened_loader = False
        run.marked.clear()
        run.weights.append(weight)
        for other in self._course.open_passes() if weight is not None else ():
            if other is not run and not other.loop.goes_with(run.loop):
                other.has_other_batches = True
                other.other_loaders.add(run.loop)
                other.has_opened_loader |= run.index == 0

    def close_turn(self, run: Pass, drawn: States, where: str, kept_bytes: int) -> None:
        """``drawn`` has the states, as it began, of the generators that it drew from. It left ``kept_bytes`` more."""
        loop = run.loop
        is_replay = run.replayed is not None
        self._count_try(run, drawn)
        loop.generators |= drawn.keys()
        if run.has_other_batches:
            self._keep_choice_of_loader(run, drawn)
        is_mixed = len({kind == SMALL for kind in run.latest(loop.lag + 1)}) > 1
        if run.has_other_batches or is_mixed or loop.turns <= 1 + loop.lag:  # the first makes what is made once
            return
        has_new_code = any(not key.startswith(WIDTH) for key in run.marked)
        is_lasting_change = self._is_exact and has_new_code and kept_bytes > _LASTING * run.height.bytes
        if is_lasting_change or loop.is_part_of_driver:  # a proof follows a lasting change
            return
        size = loop.batch_size or self._recording.request.size
        is_full = run.is_full and not self._recording.request.scouts
        if not is_full and loop.can_lighten and size > SMALL_SIZE:
            if run.is_full:  # of a larger scout
                return
            size = SMALL_SIZE
        costs = loop.costs.setdefault(is_full, Costs(size))
        costs.input_sizes.add(run.input_elements)
        cost = run.height.bytes if self._is_exact else run.input_elements
        if run.replayed and run.seeks_bound and not run.marked:  # new code needs its mark, like any other
            if drawn:
                take_forced_turn(loop, run.replayed._replace(cost=cost))
            return
        is_first_proof = loop.turns - loop.surveyed_at <= (loop.worst_count + 3) * loop.turns_per_step + 2 * loop.lag
        if loop.has_worst_batches and is_first_proof and not is_replay:
            costs.of_worst_batch = max(cost, costs.of_worst_batch or 0)
        if run.kinds[-1] == 0 and not is_replay:
            costs.least_of_worst_batch = min(cost, costs.least_of_worst_batch)
        self._compare_with_latest(run, cost, is_full)
        usual = costs.usual
        weight = None if is_replay else _steady_weight(run, bool(drawn))
        is_record = costs.add(cost, weight, loop.skipped_turns > 0, bool(drawn) or not loop.generators)
        excess = None if usual is None else cost - usual if cost > (1 + _NOTABLE) * usual else 0
        self._course.records += bool(is_record and excess)
        self._look_at_spread(loop, costs, is_full)
        if is_full:
            self._check_cost_mark(loop, costs, excess or 0, run.is_at_mark or is_replay)
            return
        if is_record and excess and not run.marked:  # any other mark of this turn leads here too
            self._mark_cost(run, cost, where)
        self._add_excess(run, excess, costs.size)
        if drawn and (is_record or (excess and run.marked)):
            self._keep_draw(run, Draw(drawn, cost, is_rare_by_count=run.is_rare_by_count), is_news=bool(excess))

    @property
    def _is_exact(self) -> bool:
        return not self._recording.device.pile_noise_bytes and self._recording.tensor_peak_bytes is not None

    def _compare_with_latest(self, run: Pass, cost: float, is_full: bool) -> None:
        loop = run.loop
        if not loop.trains:
            run.is_rising = cost > (run.latest_cost or math.inf)
            run.latest_cost = cost
            return
        if max(run.latest(loop.lag + 1), default=0) < 0:  # the trial's worst batches are no part of a schedule
            loop.climbs.add_turn(cost)
        if not loop.inner and (not loop.worst_count or set(run.latest(loop.lag + 2)) == {SMALL}):  # batches are alike
            before = self._course.step_costs.pop((loop.name, is_full), cost)
            self._course.step_costs[loop.name, is_full] = cost
            if self._recording.request.scouts:
                loop.ramp.add_turn(loop.turns, loop.skipped_turns, cost > before, cost < (1 - _NOTABLE) * before)

    def _count_try(self, run: Pass, drawn: States) -> None:
        loop = run.loop
        if loop.draws_left and run.replayed is loop.draws_left[0]:
            loop.tries += 1
            if drawn.keys() >= run.replayed.states.keys() or loop.tries >= _MOST_TRIES:
                loop.draws_left.pop(0)
                loop.tries = 0

    def _look_at_spread(self, loop: Loop, costs: Costs, is_full: bool) -> None:
        # Jumps through a schedule land on costs that look like draws, and a scout has looked at many more.
        if self._recording.earlier.reached_end and loop.skipped_turns and not costs.has_left_its_draws:
            return
        if not is_full and len(costs.draws) > _LOOK_EVERY * self._looked_at.get(loop, 0):
            self._looked_at[loop] = len(costs.draws)
            loop.spread = costs.spread()

    def _mark_cost(self, run: Pass, cost: float, where: str) -> None:
        novelty = self._course.novelty
        key = COST + run.loop.name
        if key in novelty.known and cost <= (1 + _NOTABLE) * novelty.known[key].magnitude:
            return
        novelty.marks[key] = Mark(cost, self._course.positions(), self._recording.optimizer_steps, where)
        run.marked.append(key)
        if not self._recording.request.scouts:
            novelty.awaited[key] = novelty.marks[key]

    def _add_excess(self, run: Pass, excess: float | None, size: int) -> None:
        """Inputs say nothing of work that is no model's."""
        novelty = self._course.novelty
        if excess is None or not (excess or self._is_exact):
            return
        for key in run.marked:
            mark = novelty.marks[key]
            if mark.excess is None:  # a loop inside this one knows better
                novelty.marks[key] = replace(mark, excess=(run.loop.name, excess, size))
                if novelty.awaited.get(key) is mark:
                    novelty.awaited[key] = novelty.marks[key]

    def _check_cost_mark(self, loop: Loop, costs: Costs, excess: float, is_its_turn: bool) -> None:
        awaited = self._course.novelty.awaited
        mark = awaited.get(COST + loop.name)
        if mark and mark.excess:
            _, small_excess, size = mark.excess
            is_fixed = excess > 0 or small_excess < (costs.usual or 0)  # and then a full batch's own peak can hide it
            if excess >= NEARLY * small_excess * costs.size / size or (is_its_turn and is_fixed):
                del awaited[COST + loop.name]

    def _keep_choice_of_loader(self, run: Pass, drawn: States) -> None:
        """Where a turn draws which loader it takes from, only that draw leads back to what a rare one has brought."""
        loop = run.loop
        has_room = self._recording.request.scouts and len(loop.draws) < _MOST_DRAWS
        if has_room and loop.has_several_loaders and drawn and run.marked:
            loop.draws[run.marked[0]] = Draw(drawn, 0)

    def _keep_draw(self, run: Pass, draw: Draw, is_news: bool) -> None:
        loop = run.loop
        others = [key for key in run.marked if not key.startswith((WIDTH, COST))]
        key = others[0] if others and is_news else WIDEST if len(loop.costs[False].draws) > 2 else COST
        if key in (WIDEST, COST) and draw.is_rare_by_count:
            key = _RARE_BY_COUNT
        elif key == WIDEST and key in loop.draws and loop.costs[False].has_left_its_draws:
            key = _AFTER_A_JUMP
        if key in loop.draws and loop.draws[key].cost >= draw.cost:
            return
        loop.draws[key] = draw
        if len(loop.draws) > _MOST_DRAWS:
            del loop.draws[min(loop.draws, key=lambda one: loop.draws[one].cost)]
        if is_news and self.may_replay and not self._recording.request.scouts:
            loop.draws_left.append(draw)


def _steady_weight(run: Pass, has_drawn: bool) -> Hashable | None:
    """None where the batches differ, or may: what the one before has left counts too."""
    if run.loop.is_range and run.loop.has_worst_batches:
        return ANY_BATCH if has_drawn and run.kinds[-1] < 0 else None
    if run.loop.is_range:
        return 0
    latest = {run.weights[-back] for back in range(1, min(run.loop.lag + 2, len(run.weights)) + 1)}
    return latest.pop() if len(latest) == 1 else None

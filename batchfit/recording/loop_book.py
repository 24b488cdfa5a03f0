"""Keep the books of a run's loops, as it takes their items."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from batchfit.core.settings import MIN_STEPS
from batchfit.recording.learned import Mark
from batchfit.recording.level_book import LevelBook
from batchfit.recording.loops import ORDINARY, SMALL, SMALL_SIZE, Loop, Pass
from batchfit.recording.novelty import WIDTH, Novelty
from batchfit.recording.piles import PassLevels
from batchfit.recording.recording import WITHOUT_GRADIENTS, Recording

_MOST_HUNTS = 24  # proofs in search of an input size that comes at random
_MOST_LAG = 512  # more items with no work between them are being skipped, not read ahead
_BY_CHANCE = 2  # inputs that lack the size; one may be a short batch
_MOST_CHANGES = 8  # lasting ones that are told apart; a model that is copied at every step would have no end of them
_MOST_OPENING_STEPS = 12  # longer runs need only a proof, and each further step makes them slower


class Reading(NamedTuple):
    """The state of the run between two turns."""

    kept_bytes: int = 0
    position: int = 0  # in the trace, while that is open
    seconds: float = 0.0


class LoopBook:
    """Writes the recording's course. It decides nothing, and reads neither a device nor a clock.

    A pass opens with ``begin``. Each time the run asks for an item, ``arrive`` closes the turn before, and then
    ``serve_batch`` or ``serve_index`` notes what the pacing chose. ``exhaust`` or ``close`` ends the pass.
    """

    def __init__(self, recording: Recording) -> None:
        self.levels = LevelBook(recording, self._note)
        self._recording = recording
        self._allocations = recording.allocations
        self._course = recording.course
        self._course.novelty = Novelty(recording.earlier.marks, dict(recording.earlier.marks))
        self._course.piles = dict(recording.earlier.piles)
        self._course.unrolled = set(recording.earlier.unrolled)
        self._latest: Pass | None = None  # the latest to serve an item
        self._hunts = 0
        self._sizeless_inputs: Counter[str] = Counter()  # by call, less those that show the size
        self._changes = 0  # lasting ones, after which all that recurs must be seen again
        self._micro_batch_end: tuple[int, int] | None = None  # the latest: its position, and the backward passes so far

    def begin(self, loop: Loop, length: int | None, now: Reading) -> Pass:
        recording = self._recording
        previous = loop.current
        if previous and previous.index == 0 and previous.work != recording.work and not previous.was_exhausted:
            loop.works = True  # as with ``next(iter(loader))`` in every step
        levels = PassLevels(len(loop.passes), length, now.kept_bytes, is_whole=True)
        for other in self._course.loops.values():
            if other is loop:
                continue
            if other.is_range and other.open_pass and loop.works and not other.is_part_of_driver:
                other.inner.add(loop)
            if other.passes and not loop.is_range:
                other.passes[-1].see_beginning(loop.name, now.kept_bytes)
        self.levels.see_lifetime(loop, levels)
        if self._allocations.is_open:
            self._trace_beginning(loop, now.position)
        if not loop.passes:
            loop.draws = dict(recording.earlier.draws.get(loop.name, {}))
            loop.draws_left = list(loop.draws.values())
            if loop.name in recording.earlier.holding_graphs:
                self._hold_graphs(loop)
        loop.passes.append(levels)
        furthest = dict(loop.furthest_counts)
        loop.current = Pass(loop, levels, length, recording.work, work=recording.work, furthest_before=furthest)
        return loop.current

    def arrive(self, run: Pass, now: Reading) -> bool:
        """The run asks for the next item. True if a model ran on the one before."""
        loop = run.loop
        has_worked = run.index >= 0 and self._recording.work != run.work
        if has_worked:
            self._learn_from_turn(run, now)
        elif run.index >= 0:
            run.idle += 1
            if run.idle > loop.lag + 1 and SMALL in run.kinds:
                loop.can_lighten = False  # the program passes over batches that are not full
        if self._recording.compilations:
            loop.can_lighten = False  # another size would be compiled, and then every size as a dynamic one
        if loop.works:
            self._see_company(run)
            if not loop.holds_graphs or self._recording.backward_passes != run.backward_passes:
                self.levels.end_turn(run, has_worked, now.kept_bytes, now.position)
                run.open_turns = 0
            elif has_worked:
                run.open_turns += 1
        if has_worked and not loop.inner and self._allocations.is_open:
            self._allocations.turn_starts.append(now.position)
        if run.is_singled_out and self._allocations.is_open:
            self._allocations.singled_out_ends.append(now.position)
        return has_worked

    def pass_idly(self, run: Pass) -> bool:
        """In place of a turn, if no model has run on very many items, as when samples are prepared.

        A turn's books take far longer than such an item. Some items still get them, so that the trial hears the clock.
        """
        is_idle = not run.loop.works and self._recording.work == run.work and run.idle >= _MOST_LAG
        if not is_idle or run.turns_left <= 1 or run.idle % _MOST_LAG == 0:
            return False
        run.index += 1
        run.idle += 1
        return True

    def end_micro_batch(self, position: int) -> None:
        allocations = self._allocations
        holds_graph = self._latest and self._latest.open_turns
        if allocations.is_open and allocations.opening_bounds and not holds_graph:
            allocations.step_starts.setdefault(position, "micro-batch")
            self._micro_batch_end = position, self._recording.backward_passes

    def end_step(self, position: int) -> None:
        allocations = self._allocations
        if not allocations.is_open:
            return
        allocations.turn_starts.append(position)
        allocations.step_ends.append(position)
        self._join_update_to_last_micro_batch()
        if not allocations.is_opening:
            return
        allocations.opening_bounds = [*(allocations.opening_bounds or [0]), position]
        steps = len(allocations.opening_bounds) - 1
        loop = self._latest and self._latest.loop
        awaits_worst = loop and ((loop.worst_left and loop.worst_count) or self._awaits_widest(loop))
        is_proved = steps >= max(allocations.worst_steps, default=1) + MIN_STEPS - 1 and not awaits_worst
        if is_proved or self.has_small_batches or steps >= _MOST_OPENING_STEPS:
            allocations.is_opening = False

    def prove_news(self, on_another_rank: bool) -> None:
        """After anything new, every loop's worst batches must run again."""
        novelty = self._course.novelty
        if on_another_rank or novelty.count != novelty.proved_count:
            novelty.proved_count = novelty.count
            for loop in self._course.loops.values():
                loop.prove()

    def close_run(self, run: Pass) -> None:
        """The steps have grown, so all that was proved early is proved again on the last ones."""
        run.has_closed = True
        for loop in (run.loop, *run.loop.inner):
            loop.prove()
            if not self._recording.request.scouts:  # whose tiny batches would prove nothing
                loop.draw_again()

    def serve_batch(self, run: Pass, kind: int, cuts_pass: bool, seconds: float, skipped: int = 0) -> None:
        """A pass that is cut keeps its index, as whoever counts its batches has seen no more."""
        loop = run.loop
        loop.skipped_turns += skipped
        is_in_steps = loop.trains or not self._recording.earlier.has_optimizer
        if kind >= 0 and is_in_steps:
            self._note_worst_step(loop)
        if kind == SMALL and (loop.batch_size or math.inf) > SMALL_SIZE:
            loop.was_lightened = True
            self._note_altered(run)
        if cuts_pass or skipped:
            loop.was_cut = True
            self._note_altered(run)
        self._course.loader = run
        self._serve(run, run.index + 1 + (0 if cuts_pass else skipped), kind, seconds)
        run.at_end |= cuts_pass
        self._note_batch_size(loop)

    def serve_index(self, run: Pass, index: int, seconds: float) -> None:
        loop = run.loop
        loader = self._course.loader
        if skipped := index - run.index - 1:
            loop.was_cut = True
            run.landed_at = index
            loop.skipped_turns += skipped
            for inner in loop.inner:
                inner.skipped_turns += skipped * inner.real_turns // max(1, loop.real_turns - skipped)
                if inner.current and (taken := run.takes_from(inner.current)):
                    inner.current.passed_over += skipped * taken
                    inner.has_unopened_passes |= inner.current.real_turns_left < 0
                elif inner.driver is not loop:
                    inner.skipped_passes += skipped
            self._note_altered(run)
        kind = loop.worst_left[0] if loop.worst_left else 0 if loop.is_replaying or run.is_at_mark else ORDINARY
        if kind >= 0:
            self._note_worst_step(loop)
        self._serve(run, index, kind, seconds)
        if loader and not loader.is_full and (loader.loop in loop.inner or not loop.inner):
            run.kinds[-1] = SMALL

    def exhaust(self, run: Pass) -> None:
        run.was_exhausted = run.at_end = True
        if run.loop.trains and not run.loop.repeats_data:
            for taking in self._course.open_passes():
                if taking.takes_from(run):
                    taking.data_ended_at = taking.index
        self.close(run)

    def close(self, run: Pass) -> None:
        if run.is_open and not run.at_end:
            run.levels.length = run.index + 1  # the program left it there, and will in the real run
        elif run.is_open and run.levels.is_whole and self._course.piles_up(run):
            run.loop.has_filled = not run.loop.fills_run
        run.is_open = False

    @property
    def has_small_batches(self) -> bool:
        return not self._course.is_full and self._recording.request.size > SMALL_SIZE

    def note_line(self, where: str) -> None:
        self._note(where, 1, where)

    def note_call(self, site: str, where: str) -> None:
        self._note(site, 1, where)
        # Work that comes only now and then must meet the state that later changes leave.
        self._note(f"{site} after {self._changes} changes", 1, proves=False)

    def note_lasting_change(self, what: str, count: int) -> None:
        if self._note(what, count) and self._changes < _MOST_CHANGES:
            self._changes += 1

    def note_input(self, site: str, where: str, shape: tuple[int, ...]) -> None:
        """A sample's share of the input compares between small batches and full ones."""
        course = self._course
        if not site.startswith(WITHOUT_GRADIENTS):
            course.rows.add_training(site, shape[1:])
        elif course.is_full:
            course.rows.add_evaluation(site, shape[1:])
        latest = self._latest
        run = course.loader if course.loader and course.loader.is_open else None
        kinds = run.latest(run.loop.lag + 1) if run else []
        size = (run and run.loop.batch_size) or self._recording.request.size
        if run and set(kinds) == {SMALL}:
            # A full batch from elsewhere, as in an evaluation, says nothing of what a small one's samples cost.
            run.has_other_batches |= size > SMALL_SIZE and shape[:1] == (size,) and site.startswith(WITHOUT_GRADIENTS)
            size = min(size, SMALL_SIZE)
        elif SMALL in kinds:
            return  # it may be working on a batch of either kind
        if any(one.seeks_bound for one in course.open_passes()):
            return
        key = WIDTH + site
        width = math.prod(shape) / size
        shows_size = size in shape[:2]
        if run and run.is_full and self._is_under_budget(run.loop, site, shows_size):
            width = math.prod(shape) / max(1, min(shape[:2], default=1))
            shows_size = False
        if not shows_size:
            if course.is_full:  # the program may add rows to it, and to a tiny batch none
                course.novelty.meet(key, width)
            # Its rows may or may not follow the size, so wider ones only call for a look.
            self._note(f"{WIDTH}a row in {site}", math.prod(shape[1:]), proves=False)
            return
        # The worst batch is meant to be larger than those before it.
        self._note(key, width, where, proves=all(kind < 0 for kind in kinds))
        run = run or (latest if latest and latest.loop.worst_count else None)
        if run is None or not run.is_full or run.loop.worst_left or self._hunts >= _MOST_HUNTS:
            return
        is_missed = run.loop.is_range and course.novelty.lacks_first_width(key)  # its samples may be drawn at random
        if is_missed or (course.novelty.lacks_width(key) and not run.loop.draws):
            self._hunts += 1
            run.loop.prove()

    def note_graph(self, forward_passes: Collection[int]) -> None:
        """Those that a backward pass went through, each by the count of work that includes it."""
        for loop in self._course.working_loops:
            run = loop.current
            if run is None or not any(run.first_work < work <= run.work for work in forward_passes):
                continue
            if run.is_open or loop.trains:
                self._hold_graphs(loop)
                self._note(f"forward passes in a graph of {loop.name}", len(forward_passes))
            elif not loop.is_over_data_loader:
                self.leave_alone(loop)

    def _is_under_budget(self, loop: Loop, site: str, shows_size: bool) -> bool:
        """Of tokens, say. The size is then no count of rows, and shows in a shape only by chance."""
        if loop.batch_size is not None:
            return False
        self._sizeless_inputs[site] += -1 if shows_size else 1
        loop.is_under_budget = min(self._sizeless_inputs.values()) >= _BY_CHANCE
        return self._sizeless_inputs[site] >= _BY_CHANCE

    def _hold_graphs(self, loop: Loop) -> None:
        """One small batch would hide what the step takes, and what its turns keep until it ends is no pile."""
        if loop.holds_graphs:
            return
        loop.holds_graphs = True
        loop.can_lighten = False
        if run := loop.current:
            run.level = None
            run.levels.small_rises.clear()
            run.levels.full_rises.clear()
            if loop.name not in self._recording.earlier.piles:
                self._course.piles.pop(loop.name, None)

    def leave_alone(self, loop: Loop) -> None:
        course = self._course
        course.unrolled.add(loop.name)
        course.piles.pop(loop.name, None)
        course.novelty.count += 1  # it may have been cut, so the step is proved again
        course.loops.pop(loop.name, None)
        for other in course.loops.values():
            other.inner.discard(loop)
            if other.driver is loop:
                other.driver = None

    def _note_batch_size(self, loop: Loop) -> None:
        """A schedule may raise it from pass to pass, which neither small batches nor a sample's width would show."""
        loop.first_batch_size = loop.first_batch_size or loop.batch_size
        if loop.batch_size and loop.first_batch_size and loop.batch_size > loop.first_batch_size:
            self._note(f"batch size of {loop.name}", loop.batch_size / loop.first_batch_size, loop.where)

    def _join_update_to_last_micro_batch(self) -> None:
        """Where the optimizer steps after a loop over micro-batches, replays would take that part for one more."""
        if self._micro_batch_end:
            position, backward_passes = self._micro_batch_end
            if backward_passes == self._recording.backward_passes:
                self._allocations.step_starts.pop(position, None)
        self._micro_batch_end = None

    def _note_worst_step(self, loop: Loop) -> None:
        """By the trace's steps, of which a loop over micro-batches has no count. The very first is never repeated."""
        allocations = self._allocations
        has_worst = loop.worst_count or (loop.is_replaying and self._awaits_widest(loop))
        steps_ahead = loop.steps - max(0, loop.turns - loop.lag) // loop.turns_per_step
        number = max(0, len(allocations.opening_bounds) - 1) + steps_ahead
        if has_worst and allocations.is_opening and number:
            allocations.worst_steps.add(number)

    def _awaits_widest(self, loop: Loop) -> bool:
        """Where the cost is random, the widest draw is the worst step that replays scale down from."""
        return bool(loop.draws_left and self._recording.spread_of(loop))

    def _note(self, key: str, magnitude: float, where: str = "", proves: bool = True) -> bool:
        course = self._course
        if not course.novelty.is_news(key, magnitude, course.is_full):
            return False
        mark = Mark(magnitude, course.positions(), self._recording.optimizer_steps, where)
        is_record = course.novelty.add(key, mark, course.is_full, proves)
        for run in course.open_passes() if is_record else ():
            run.marked.append(key)
        return is_record

    def _trace_beginning(self, loop: Loop, position: int) -> None:
        if not self._recording.steps:
            self._allocations.opening_bounds = [position]
            self._allocations.turn_starts.append(position)
        if not loop.full_turn_ends:
            loop.traced_from = position
        elif not loop.traced_until and not loop.fills_run:
            loop.traced_until = position
            loop.traced_turns = loop.full_turns

    def _learn_from_turn(self, run: Pass, now: Reading) -> None:
        loop = run.loop
        if not loop.works:
            loop.works = True
            loop.prove()
            for outer in self._course.loops.values():
                if self._encloses(outer, run):
                    outer.inner.add(loop)
        if not loop.is_range and SMALL not in run.kinds and run.idle < _MOST_LAG:
            loop.lag = max(loop.lag, run.idle)
        run.works = True
        run.idle = 0
        loop.trains |= self._recording.backward_passes != run.backward_passes
        if self._recording.optimizer_steps != run.optimizer_steps and not run.at_end:
            self._learn_accumulation(run)
        if run.is_full or loop.is_range:
            loop.full_seconds.append(now.seconds - run.seconds)

    def _learn_accumulation(self, run: Pass) -> None:
        if run.index_at_step is None:
            if run.number == 0:
                run.loop.turns_per_step = max(1, run.index + 1 - min(run.loop.lag, 1))
        elif run.levels.is_whole:
            run.loop.turns_per_step = max(1, run.index - run.index_at_step)
        run.index_at_step = run.index

    def _encloses(self, outer: Loop, run: Pass) -> bool:
        if outer is run.loop or not outer.is_range or not outer.open_pass or outer.open_pass.work > run.work:
            return False
        names = list(self._course.loops)
        return not run.loop.is_range or names.index(outer.name) < names.index(run.loop.name)

    def _see_company(self, run: Pass) -> None:
        """Two loops that are asked in turn, with no work between, go in step."""
        loop = run.loop
        other = self._latest
        if loop.leader and not loop.leader.open_pass and run.index >= 0 and not run.at_end:
            loop.leader = None  # ``itertools.cycle`` goes on without it
        if run.index < 0 or other is None or other.loop is loop:
            return
        if not other.is_open or other.work != self._recording.work:
            return
        if other.loop.is_range and other.loop not in loop.inner:  # a range too can be taken from, inside a generator
            loop.driver = other.loop
            other.loop.inner.add(loop)
        elif not loop.is_range and not other.loop.is_range and other.loop.leader is None:
            loop.leader = other.loop

    def _serve(self, run: Pass, index: int, kind: int, seconds: float) -> None:
        recording = self._recording
        run.index = index
        run.at_end = index + 1 == run.length
        run.is_replaying = kind >= 0 and run.loop.is_replaying
        run.is_singled_out = False
        run.is_rare_by_count = False
        run.levels.turns += 1
        run.kinds.append(kind)
        run.has_full_turn |= kind != SMALL
        run.work = recording.work
        run.optimizer_steps = recording.optimizer_steps
        run.backward_passes = recording.backward_passes
        run.novelties = self._course.novelties_in_code
        run.seconds = seconds
        run.loop.furthest_index = max(run.loop.furthest_index, index)
        for name, count in run.loop.counts.items():
            run.loop.furthest_counts[name] = max(count.value, run.loop.furthest_counts.get(name, count.value))
        run.loop.count(kind)
        self._latest = run

    def _note_altered(self, run: Pass) -> None:
        run.levels.is_whole = False
        self._course.altered.pop(run.loop.name, None)
        self._course.altered[run.loop.name] = None

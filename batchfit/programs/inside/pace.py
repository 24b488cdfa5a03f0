"""Keep the books of a program's loops as it takes their items, and ask the route what comes next."""

import math
import os
from collections.abc import Callable

import torch.distributed as dist

from batchfit.programs import piles
from batchfit.programs.inside.clock import Clock
from batchfit.programs.inside.holders import largest_holder
from batchfit.programs.inside.loops import ORDINARY, SMALL, SMALL_SIZE, Loop, Pass
from batchfit.programs.inside.named_numbers import NamedNumbers
from batchfit.programs.inside.novelty import MEMORY, WIDTH, Novelty
from batchfit.programs.inside.recorder import ProgramRecorder
from batchfit.programs.inside.route import Route
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.piles import PassLevels
from batchfit.programs.records import Order, Position

# Of the budget. Each further proof for memory that stays needs twice as much of it, up to the second share.
_LEAST_LEVEL_SHARE, _MOST_LEVEL_SHARE = 0.0025, 0.02
_MOST_HUNTS = 24  # proofs in search of an input size that comes at random
_MOST_LAG = 512


class Pace:
    def __init__(
        self,
        order: Order,
        recorder: ProgramRecorder,
        mailbox: Mailbox,
        on_turn: Callable[[], None],
        has_waiting_branch: Callable[[], bool],
        numbers: NamedNumbers,
    ) -> None:
        self.loops: dict[str, Loop] = {}
        self.clock = Clock(order.seconds)
        self.novelty = Novelty(order.learned.marks, self._locate)
        self.route = Route(order, self.clock, self.novelty, self.loops, has_waiting_branch, numbers)
        self.loader: Pass | None = None  # the latest to serve a batch
        self.altered: dict[str, None] = {}  # the latest last
        self._order, self._recorder, self._mailbox, self._on_turn = order, recorder, mailbox, on_turn
        self._latest: Pass | None = None
        self._proved_novelties = self._hunts = 0
        self._others_novelties: dict[int, int] = {}
        self._changes = 0  # lasting ones, after which all that recurs must be seen again

    @property
    def is_full(self) -> bool:
        return self.loader is None or self.loader.is_full

    def begin(self, loop: Loop, length: int | None) -> Pass:
        if (previous := loop.current) and previous.index == 0 and previous.work != self._recorder.work:
            loop.works |= not previous.was_exhausted  # as with ``next(iter(loader))`` in every step
        for outer in self.loops.values():
            if outer.is_range and outer is not loop and outer.current and outer.current.is_open and loop.works:
                outer.inner.add(loop)
        self._recorder.begin_pass()
        if self._recorder.trace and not loop.full_turn_ends:
            loop.traced_from = self._recorder.trace.event_count()
        elif self._recorder.trace and not loop.traced_until:
            loop.traced_until, loop.traced_turns = self._recorder.trace.event_count(), loop.full_turns
        levels = PassLevels(len(loop.passes), length, self._recorder.kept_bytes(), is_whole=True)
        for other in self.loops.values():
            if other is not loop and other.passes and not loop.is_range:
                other.passes[-1].see_beginning(loop.name, levels.before)
        loop.passes.append(levels)
        loop.current = run = Pass(loop, levels, length, work=self._recorder.work)
        return run

    def arrive(self, run: Pass) -> None:
        """The program asks for the next item, so the turn of the one before is over."""
        loop, recorder = run.loop, self._recorder
        has_worked = run.index >= 0 and recorder.work != run.work
        if has_worked:
            self._learn_from_turn(run)
        elif run.index >= 0:
            run.idle += 1
            if run.idle > loop.lag + 1 and SMALL in run.kinds:
                loop.can_lighten = False  # the program passes over batches that are not full
        if loop.works:
            self._see_company(run)
            self._keep_level(run, has_worked)
        if has_worked or not loop.is_range:
            recorder.end_turn(has_worked and not loop.inner)
        if self.novelty.count != self._proved_novelties or self._others_saw_novelty():
            self._proved_novelties = self.novelty.count
            for other in self.loops.values():
                other.prove()
        if recorder.work:
            self.clock.tick()
            self.route.optimizer_steps = recorder.optimizer_steps
            self._on_turn()

    def next_batch(self, run: Pass) -> int:
        loop = run.loop
        if self._recorder.compilations:
            loop.can_lighten = False  # another size would be compiled, and then every size as a dynamic one
        kind, is_last = self.route.next_batch(run)
        if loop.leader and loop.leader.current and loop.leader.current.kinds:
            kind = SMALL if loop.leader.current.kinds[-1] == SMALL and loop.can_lighten else max(kind, ORDINARY)
        kind, last = self._agreed(run, kind, is_last)
        if kind >= 0 and self._recorder.is_opening and loop.worst_count and (loop.trains or not self._has_optimizer):
            self._recorder.worst_steps.add(loop.turns // loop.turns_per_step)
        if kind == SMALL and (loop.batch_size or math.inf) > SMALL_SIZE:
            loop.was_lightened, run.levels.is_whole = True, False
            self._note_altered(loop)
        if last:
            loop.was_cut, run.levels.is_whole = True, False
            self._note_altered(loop)
        self.loader = run
        self._serve(run, run.index + 1, kind, bool(last))
        return kind

    def next_index(self, run: Pass) -> int:
        loop = run.loop
        index = self._agreed(run, self.route.next_index(run))[0] if run.works else run.index + 1
        if skipped := index - run.index - 1:
            loop.was_cut, run.levels.is_whole, run.landed_at = True, False, index
            for inner in loop.inner:
                inner.skipped_passes += skipped * (inner.driver is not loop)
            self._note_altered(loop)
        is_small = self.loader is not None and not self.is_full and (self.loader.loop in loop.inner or not loop.inner)
        self._serve(run, index, 0 if loop.worst_left else ORDINARY, False)
        if is_small:
            run.kinds[-1] = SMALL
        return index

    def exhaust(self, run: Pass) -> None:
        run.was_exhausted = run.at_end = True
        self.close(run)

    def close(self, run: Pass) -> None:
        if run.is_open and not run.at_end:
            run.levels.length = run.index + 1  # the program left it there, and will in the real run
        elif run.is_open and run.loop.name in self.route.piles and run.levels.is_whole:
            run.loop.has_filled |= run.number >= self.route.piles[run.loop.name].first_pass
        run.is_open = False

    def on_line(self, key: str) -> None:
        self.novelty.note(key, 1, self.is_full, key)

    def on_call(self, site: str, where: str) -> None:
        self.novelty.note(site, 1, self.is_full, where)
        # Work that comes only now and then must meet the state that later changes leave.
        self.novelty.note(f"{site} after {self._changes} changes", 1, self.is_full, where, proves=False)

    def on_lasting_change(self, what: str, count: int) -> None:
        self._changes += self.novelty.note(what, count, self.is_full) and self._changes < 8

    def on_input(self, site: str, where: str, shape: tuple[int, ...]) -> None:
        """A sample's share of the input compares between small batches and full ones."""
        run = self.loader if self.loader and self.loader.is_open else None
        kinds = run.latest(run.loop.lag + 1) if run else []
        size = (run.loop.batch_size if run else None) or self._order.request.size
        if SMALL in kinds:
            size = min(size, SMALL_SIZE) if set(kinds) == {SMALL} else -1
        if size not in shape[:2]:
            return
        key, width = WIDTH + site, math.prod(shape) / size
        # The worst batch is meant to be larger than those before it.
        self.novelty.note(key, width, self.is_full, where, proves=not any(kind >= 0 for kind in kinds))
        if (latest := self._latest) and latest.loop.is_range and not latest.at_end and not run:
            seen = latest.loop.widths.setdefault(site, set())
            seen.update([width] * (len(seen) < 3))
        hunts = run and self.is_full and not run.loop.worst_left and self._hunts < _MOST_HUNTS
        if run and hunts and self.novelty.lacks_width(key):
            self._hunts += 1
            run.loop.prove()

    def on_pause_between_steps(self, rise_bytes: int, peak_bytes: int) -> None:
        for loop in self.loops.values():
            if (run := loop.current) and run.is_open and not run.at_end and 0 < run.index < 4:
                loop.usual_rise_bytes = max(loop.usual_rise_bytes, rise_bytes)
            elif run and (run.at_end or not run.is_open):
                usual = loop.usual_rise_bytes * (run.is_open or loop.lag > 0)
                run.levels.join_bytes = max(run.levels.join_bytes, rise_bytes - usual)
                run.levels.join_peak_bytes = max(run.levels.join_peak_bytes, peak_bytes)

    @property
    def _has_optimizer(self) -> bool:
        return self._order.learned.has_optimizer

    def _learn_from_turn(self, run: Pass) -> None:
        loop, recorder = run.loop, self._recorder
        if not loop.works:
            loop.works = True
            loop.prove()
            for outer in self.loops.values():
                if outer.is_range and outer.current and outer.current.is_open and outer.current.work <= run.work:
                    outer.inner.update([loop] * (outer is not loop and self._encloses(outer, loop)))
        if not loop.is_range and SMALL not in run.kinds and run.idle < _MOST_LAG:
            loop.lag = max(loop.lag, run.idle)
        run.works, run.idle = True, 0
        loop.trains |= recorder.recording.backward_passes != run.backward_passes
        if recorder.optimizer_steps != run.optimizer_steps and not run.at_end:
            if run.index_at_step is not None:
                loop.turns_per_step = (
                    max(1, run.index - run.index_at_step) if run.levels.is_whole else loop.turns_per_step
                )
            elif run.number == 0:
                loop.turns_per_step = max(1, run.index + 1 - min(loop.lag, 1))
            run.index_at_step = run.index
        if run.is_full or loop.is_range:
            loop.full_seconds.append(self.clock.tick() - run.seconds)

    def _encloses(self, outer: Loop, inner: Loop) -> bool:
        names = list(self.loops)
        return names.index(outer.name) < names.index(inner.name) or not inner.is_range

    def _see_company(self, run: Pass) -> None:
        """Two loops that are asked in turn, with no work between, go in step."""
        loop, other = run.loop, self._latest
        if loop.is_range or not other or other.loop is loop or run.index < 0 or other.work != self._recorder.work:
            return
        if other.is_open and other.loop.is_range:
            loop.driver = other.loop
            other.loop.inner.add(loop)
        elif other.is_open and other.loop.leader is None:
            loop.leader = other.loop

    def _keep_level(self, run: Pass, has_worked: bool) -> None:
        loop, level = run.loop, self._recorder.kept_bytes()
        kinds = [kind == SMALL for kind in run.latest(loop.lag + 2)]
        is_steady = len(kinds) == loop.lag + 2 and len(set(kinds)) == 1
        if is_steady and run.level is not None and run.novelties == self._novelties_in_code():
            run.levels.settled = run.levels.settled or run.level
            (run.levels.small_rises if kinds[0] else run.levels.full_rises).append(level - run.level)
            if (
                not kinds[0]
                and self._recorder.trace
                and loop.name in self.route.piles
                and run.number >= self.route.piles[loop.name].first_pass
            ):
                self._recorder.piling_turn_ends.append(position := self._recorder.trace.event_count())
                loop.full_turn_ends += [position] * (not loop.traced_until)
                if run.at_end and not loop.traced_until:
                    loop.last_turn_end = position
        run.level = level
        if has_worked and not loop.inner and (not any(kinds) or self._order.scouts):
            loop.lowest_level = min(level, loop.lowest_level or level)
        if not loop.inner:
            self._recorder.piled_bytes = max(0, level - (loop.lowest_level or level))
        if is_steady and has_worked and not loop.inner and (budget := self.route.budget_bytes):
            proved = loop.proved_levels.setdefault(kinds[0], level)
            is_known = self._order.scouts and loop.level_proofs >= 2 and run.index > 2 * loop.lag + 3  # as a pile
            if not is_known and level - proved > budget * min(
                _MOST_LEVEL_SHARE, _LEAST_LEVEL_SHARE * 2**loop.level_proofs
            ):
                loop.proved_levels[kinds[0]], loop.level_proofs = level, loop.level_proofs + 1
                self.novelty.note(MEMORY + loop.name, 2.0 ** min(loop.level_proofs, 500), self.is_full)
        if self._order.scouts and loop.holder is None and piles.pile_so_far(run.levels):
            loop.holder = largest_holder(self._recorder.device_kind)
        if loop.level_proofs and not loop.inner and not self._order.scouts and loop.name not in self.route.piles:
            # One that was lost in the noise at the scout's size, or that begins where the scout did not get.
            pile = piles.pile_so_far(run.levels)
            self.route.piles |= {loop.name: pile} if pile else {}

    def _serve(self, run: Pass, index: int, kind: int, is_last: bool) -> None:
        loop, recorder = run.loop, self._recorder
        run.index, run.at_end, run.levels.turns = index, is_last or index + 1 == run.length, run.levels.turns + 1
        run.kinds.append(kind)
        run.has_full_turn |= kind != SMALL
        run.work, run.optimizer_steps, run.seconds = recorder.work, recorder.optimizer_steps, self.clock.spent
        run.backward_passes, run.novelties = recorder.recording.backward_passes, self._novelties_in_code()
        loop.furthest_index = max(loop.furthest_index, index)
        loop.count(kind)
        self._latest = run
        recorder.loop_name = loop.name
        recorder.has_small_batches = not self.is_full and self._order.request.size > SMALL_SIZE
        recorder.slices_backward = self.is_full and (loop.is_proving or loop.turns <= 3 + loop.lag)
        recorder.awaits_worst = bool(loop.worst_left and loop.worst_count)

    def _novelties_in_code(self) -> int:
        return self.novelty.count - sum(loop.level_proofs for loop in self.loops.values())

    def _note_altered(self, loop: Loop) -> None:
        self.altered.pop(loop.name, None)
        self.altered[loop.name] = None

    def _locate(self) -> tuple[dict[str, Position], int]:
        passes = (run for loop in self.loops.values() if (run := loop.current) and run.index >= 0)
        return {run.loop.name: run.position() for run in passes}, self._recorder.optimizer_steps

    def _agreed(self, run: Pass, *choice: int) -> tuple[int, ...]:
        """Ranks that took different batches, or different numbers of them, would wait for each other for ever."""
        if world_size() == 1:
            return choice
        question = f"{run.loop.name} {run.number} {run.index}"
        return tuple(map(int, self._mailbox.agree(question, " ".join(str(int(part)) for part in choice)).split()))

    def _others_saw_novelty(self) -> bool:
        if world_size() == 1:
            return False
        if self._others_novelties.get(os.getpid()) != self.novelty.count:
            self._mailbox.post("novelties", self.novelty.count)
        before, self._others_novelties = self._others_novelties, self._mailbox.read("novelties")
        return any(count != before.get(pid) for pid, count in self._others_novelties.items() if pid != os.getpid())


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

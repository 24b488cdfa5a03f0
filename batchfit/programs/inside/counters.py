"""The program's counts of steps and samples. When turns are left out, these move on as if they had run."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from batchfit._compat import progress
from batchfit.programs.inside.frames import MISSING, Place, evaluate, variables_of
from batchfit.programs.inside.tallies import Iterated, OptimizerSteps, Repeated, Tally, is_number, tally_of
from batchfit.programs.source_counters import Update
from batchfit.recording.loops import SMALL, Count, Loop, Pass, Target

Values = Mapping[str, float]


class Counters:
    """A counter is whatever the user's code adds to in every step, and what a trainer counts in.

    ``read`` also follows values that can only be watched, such as a test's operands.
    """

    def __init__(self) -> None:
        self.fell_behind: set[str] = set()  # watched values that did not follow a jump
        self.has_moved = False
        self._tallies: dict[str, list[Tally]] = {}
        # Every program has these, so they move with a jump, but are no sign that it can be steered by its counts.
        self._of_optimizers: set[str] = set()
        self._optimizer_rates: dict[Loop, Values] = {}
        self._rejected: set[Update] = set()
        self._frames: set[FrameType] = set()
        self._trainers: dict[str, progress.Count] = {}
        self._history: dict[Loop, deque[Values]] = {}  # of the turns since its last jump
        self._known: set[Loop] = set()  # whose rates have been read
        self._promised: dict[Loop, Values] = {}  # how far the last jump should at least have moved each value

    def note(self, name: str, update: Update, frame: FrameType) -> None:
        """The program is about to make that update."""
        if update.rule:
            self._note_rule(f"the updates of {name}", update, frame)
            return
        known = self._tallies.get(name)
        if update in self._rejected or (known and not update.variable.owner and known[0].frame in (None, frame)):
            return
        if place := Place.of(update.variable, frame):
            if tally := tally_of(update, place):
                self.add(name, tally)
            else:
                self._rejected.add(update)

    def add(self, name: str, tally: Tally) -> None:
        self._tallies[name] = [tally]
        if tally.frame:
            self._frames.add(tally.frame)

    def include(self, held: Mapping[str, object]) -> None:
        for name, value in held.items():
            if type(value) is itertools.count:
                self.add(f"the count in {name}", Iterated(value))
            elif issubclass(type(value), LRScheduler):
                self.add(f"the steps of {name}", Place(value, "last_epoch"))

    def include_optimizer(self, name: str, optimizer: Optimizer) -> None:
        self._of_optimizers.add(name)
        self.add(name, OptimizerSteps(optimizer))

    def leave_to_other_loop(self, loop: Loop) -> None:
        loop.counts = {}
        loop.is_being_read = False
        self._optimizer_rates.pop(loop, None)

    def move_in(self, frame: FrameType | None) -> bool:
        """Whether some count is a variable of that frame, as in a generator that gives a schedule."""
        return frame in self._frames

    def forget(self, frame: FrameType) -> None:
        if frame in self._frames:
            self._frames.remove(frame)
            self._tallies = {name: tallies for name, tallies in self._tallies.items() if tallies[0].frame is not frame}

    def find_trainers(self, frames: Iterable[FrameType]) -> None:
        owners = []
        for frame in filter(progress.is_trainers, frames):
            with variables_of(frame) as variables:
                owners.append(variables.get("self"))
        for name, count in progress.counts_of(owners).items():
            self._tallies[name] = [Place(count.owner, attribute) for attribute in count.attributes]
            self._trainers[name] = count._replace(owner=None)

    def trainers_intervals(self) -> Iterator[tuple[str, int, int]]:
        """Each with its count's name before it, and its present value after."""
        for name, count in self._trainers.items():
            if name in self._tallies and is_number(value := self._tallies[name][0].get()):
                yield from ((name, every, value) for every in count.intervals)

    def trainers_ends(self) -> list[Target]:
        return [Target(name, count.end, True) for name, count in self._trainers.items() if count.end]

    def read(self, run: Pass, watched: Values) -> None:
        """Between two turns. It updates the loop's counts, and their rates once two steps agree on them."""
        loop = run.loop
        span = loop.turns_per_step
        history = self._history.get(loop)
        if history is None or history.maxlen != 2 * span + 1:
            history = self._history[loop] = deque(history or (), maxlen=2 * span + 1)
        if run.index < 0:
            history.clear()
            self._promised.pop(loop, None)
        own = {name: value for name, tallies in self._tallies.items() if is_number(value := tallies[0].get())}
        values = {**watched, **own}
        was_lightened = any(one.was_lightened for one in (loop, *loop.inner))
        # A range hears of a small batch only one turn after the loader that it takes from.
        in_step = [run, *(one.current for one in loop.inner if one.driver is loop and one.current)]
        is_lightened = was_lightened and any(
            SMALL in one.latest(2 * span + loop.lag + loop.is_range) for one in in_step
        )
        if is_lightened and len(history) >= span:
            self._make_up_for_small_batches(loop, values, history[-span])
        if run.index >= 0:  # until then, some still stand where the last pass left them
            history.append(values)
        if len(history) > span or (run.at_end and span == 1):
            self._check_promises(loop, values)
        rates = self._rates_in(loop)
        if len(history) == history.maxlen:
            self._known.add(loop)
            for name, value in values.items():
                steps = history[0].get(name), history[span].get(name), value
                rate = _rate(*steps, is_added_to=name in own) / span
                # Small batches, or a short last one, say nothing against the rate of full ones.
                is_uneven = is_lightened or not _rate(*steps, is_added_to=False)
                has_moved = rate or (is_lightened and value != steps[0])
                if not (is_uneven and has_moved and name in rates):
                    rates[name] = rate
        loop.is_being_read = loop not in self._known
        self._optimizer_rates[loop] = {name: rates.pop(name) for name in self._of_optimizers if name in rates}
        loop.counts = {name: Count(values.get(name, math.nan), rate) for name, rate in rates.items() if rate}

    def advance(self, loop: Loop, turns: int) -> None:
        if not turns or loop not in self._history:
            return
        self._history[loop].clear()
        self._promised[loop] = {name: value + rate * turns / 2 for name, (value, rate) in loop.counts.items()}
        self._shift({name: rate * turns for name, rate in self._rates_in(loop).items() if rate})
        loop.counts = {name: Count(value + rate * turns, rate) for name, (value, rate) in loop.counts.items()}

    def _rates_in(self, loop: Loop) -> dict[str, float]:
        return {**self._optimizer_rates.get(loop, {}), **{name: count.rate for name, count in loop.counts.items()}}

    def _note_rule(self, name: str, update: Update, frame: FrameType) -> None:
        assert update.rule is not None
        operands = evaluate(update.rule.read, frame)
        if operands is MISSING or not all(map(is_number, operands)) or not (place := Place.of(update.variable, frame)):
            return
        earlier = self._tallies.get(name)
        self.add(name, Repeated(update, place, operands, 1 + (earlier[0].get() if earlier else 0)))

    def _shift(self, amounts: Values) -> None:
        """All are read before any is set, since one count can go by several names."""
        moves = [(name, tally, tally.get()) for name in amounts for tally in self._tallies.get(name, ())]
        for name, tally, value in moves:
            if is_number(value):
                tally.set(value + (round(amounts[name]) if type(value) is int else amounts[name]))
                self.has_moved |= name not in self._of_optimizers

    def _make_up_for_small_batches(self, loop: Loop, values: dict[str, float], before: Values) -> None:
        """So that a count of samples stays that of the real run."""
        missing = {}
        for name, count in loop.counts.items():
            step = count.rate * loop.turns_per_step
            if name in self._tallies and name in before and name in values:
                gone = values[name] - before[name]
                if type(gone) is int and 0 < gone / step < 1:
                    missing[name] = step - gone
                    values[name] += round(step - gone)
        self._shift(missing)

    def _check_promises(self, loop: Loop, values: Values) -> None:
        for name, least in self._promised.pop(loop, {}).items():
            if name in loop.counts and (values.get(name, least) - least) * loop.counts[name].rate < 0:
                self.fell_behind.add(name)


def _rate(first: float | None, second: float | None, third: float, is_added_to: bool) -> float:
    """For one step, or 0. A count of tokens grows unevenly, but a sum of losses is no count."""
    if first is None or second is None:
        return 0
    earlier = second - first
    later = third - second
    if is_added_to and type(third) is int and earlier * later > 0:
        return (earlier + later) / 2
    return later if math.isclose(earlier, later, rel_tol=1e-6) else 0

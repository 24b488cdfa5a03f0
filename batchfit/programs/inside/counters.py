"""The program's counts of steps and samples. When turns are left out, these move on as if they had run."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType

from torch.optim.lr_scheduler import LRScheduler

from batchfit._compat import progress
from batchfit.programs.inside.frames import MISSING, Place, evaluate, variables_of
from batchfit.programs.source_loops import Update
from batchfit.recording.loops import SMALL, Count, Loop, Pass, Target

Values = Mapping[str, float]
_MOST_UPDATES = 1_000_000  # in one jump; by then a rule has reached its cap, or goes round


class _Counting:
    """An ``itertools.count``."""

    def __init__(self, count: Iterator[int]) -> None:
        self._count = count

    @property
    def value(self) -> int:
        return int(repr(self._count)[len("count(") : -1])

    @value.setter
    def value(self, wanted: int) -> None:
        deque(itertools.islice(self._count, max(0, wanted - self.value)), maxlen=0)


class _Repeating:
    """How often an update with a rule has been made."""

    def __init__(self, update: Update, place: Place, operands: Sequence[float], times: int) -> None:
        self.place = place
        self._update = update
        self._operands = list(operands)
        self._times = times

    @property
    def value(self) -> int:
        return self._times

    @value.setter
    def value(self, wanted: int) -> None:
        rule = self._update.rule
        assert rule is not None
        position = rule.operands.index(self._update.variable.text)
        operands = self._operands
        operands[position] = self.place.get()
        with contextlib.suppress(ArithmeticError, TypeError):  # the program's own line will raise it too
            for _ in range(min(wanted - self._times, _MOST_UPDATES)):
                operands[position] = rule.holds(*operands)
            self.place.set(operands[position])
        self._times = wanted


class Counters:
    """A counter is whatever the user's code adds to in every step, and what a trainer counts in.

    ``read`` also follows values that can only be watched, such as a test's operands.
    """

    def __init__(self) -> None:
        self.fell_behind: set[str] = set()  # watched values that did not follow a jump
        self.has_moved = False
        self._places: dict[str, list[Place]] = {}
        self._own: dict[str, _Counting | _Repeating] = {}  # which their places refer to only weakly
        self._frames: set[FrameType] = set()
        self._trainers: dict[str, progress.Count] = {}
        self._history: dict[Loop, deque[Values]] = {}  # of the turns since its last jump
        self._known: set[Loop] = set()  # whose rates have been read
        self._promised: dict[Loop, Values] = {}  # how far the last jump should at least have moved each value

    def note(self, name: str, update: Update, frame: FrameType) -> None:
        """The program is about to make that update."""
        variable = update.variable
        if update.rule:
            self._note_rule(f"the updates of {name}", update, frame)
            return
        known = self._places.get(name)
        if known and not variable.owner and known[0].frame in (None, frame):
            return
        if place := Place.of(variable, frame):
            self.add(name, place)

    def add(self, name: str, place: Place) -> None:
        self._places[name] = [place]
        if place.frame:
            self._frames.add(place.frame)

    def include(self, held: Mapping[str, object]) -> None:
        for name, value in held.items():
            if type(value) is itertools.count and repr(value)[len("count(") : -1].isdigit():
                self._add_own(f"the count in {name}", _Counting(value))
            elif issubclass(type(value), LRScheduler):
                self.add(f"the steps of {name}", Place(value, "last_epoch"))

    def forget(self, frame: FrameType) -> None:
        if frame in self._frames:
            self._frames.remove(frame)
            own = (name for name, one in self._own.items() if isinstance(one, _Repeating) and one.place.frame is frame)
            for name in [*own, *(name for name, places in self._places.items() if places[0].frame is frame)]:
                self._places.pop(name, None)
                self._own.pop(name, None)

    def find_trainers(self, frames: Iterable[FrameType]) -> None:
        owners = []
        for frame in filter(progress.is_trainers, frames):
            with variables_of(frame) as variables:
                owners.append(variables.get("self"))
        for name, count in progress.counts_of(owners).items():
            self._places[name] = [Place(count.owner, attribute) for attribute in count.attributes]
            self._trainers[name] = count._replace(owner=None)

    def trainers_targets(self) -> list[Target]:
        """The first time that each interval comes round, and the end."""
        targets = [Target(name, every) for name, count in self._trainers.items() for every in count.intervals]
        return targets + [Target(name, count.end, True) for name, count in self._trainers.items() if count.end]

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
        own = {name: value for name, places in self._places.items() if _is_number(value := places[0].get())}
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
        rates = {name: count.rate for name, count in loop.counts.items()}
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
        loop.counts = {name: Count(values.get(name, math.nan), rate) for name, rate in rates.items() if rate}

    def advance(self, loop: Loop, turns: int) -> None:
        if not turns or loop not in self._history:
            return
        self._history[loop].clear()
        self._promised[loop] = {name: value + rate * turns / 2 for name, (value, rate) in loop.counts.items()}
        for name, (value, rate) in loop.counts.items():
            self._shift(name, rate * turns)
            loop.counts[name] = Count(value + rate * turns, rate)

    def _add_own(self, name: str, counter: _Counting | _Repeating) -> None:
        self._own[name] = counter
        self._places[name] = [Place(counter, "value")]

    def _note_rule(self, name: str, update: Update, frame: FrameType) -> None:
        """What is counted is how often it runs. To move that on is to apply the rule as often."""
        assert update.rule is not None
        operands = evaluate(update.rule.read, frame)
        if operands is MISSING or not all(map(_is_number, operands)) or not (place := Place.of(update.variable, frame)):
            return
        earlier = self._own.get(name)
        self._add_own(name, _Repeating(update, place, operands, 1 + (earlier.value if earlier else 0)))
        if place.frame:
            self._frames.add(place.frame)

    def _shift(self, name: str, amount: float) -> None:
        for place in self._places.get(name, ()):
            if _is_number(value := place.get()):
                place.set(value + (round(amount) if type(value) is int else amount))
                self.has_moved = True

    def _make_up_for_small_batches(self, loop: Loop, values: dict[str, float], before: Values) -> None:
        """So that a count of samples stays that of the real run."""
        for name, count in loop.counts.items():
            step = count.rate * loop.turns_per_step
            if name in self._places and name in before and name in values:
                gone = values[name] - before[name]
                if type(gone) is int and 0 < gone / step < 1:
                    self._shift(name, step - gone)
                    values[name] += round(step - gone)

    def _check_promises(self, loop: Loop, values: Values) -> None:
        for name, least in self._promised.pop(loop, {}).items():
            if name in loop.counts and (values.get(name, least) - least) * loop.counts[name].rate < 0:
                self.fell_behind.add(name)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _rate(first: float | None, second: float | None, third: float, is_added_to: bool) -> float:
    """For one step, or 0. A count of tokens grows unevenly, but a sum of losses is no count."""
    if first is None or second is None:
        return 0
    earlier = second - first
    later = third - second
    if is_added_to and type(third) is int and earlier * later > 0:
        return (earlier + later) / 2
    return later if math.isclose(earlier, later, rel_tol=1e-6) else 0

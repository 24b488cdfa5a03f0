"""What a short trial's steps do that shows that the run changes as it goes, so that they do not stand for it.

Any sign will do: a false one only costs the time of following the whole run.
"""

import contextlib
import itertools
import math
import pickle
import random
from collections import deque
from collections.abc import Sequence

import numpy as np

from batchfit.report import following as prose
from batchfit.trial.branch_watch import BranchWatch
from batchfit.trial.branches import reason_to_differ
from batchfit.trial.user_code import numbers_in, objects_of

_Generator = random.Random | np.random.Generator | np.random.RandomState
_TIMES = 2  # what happens once is a part of setting up


class Signs:
    """A turn lasts from when a batch has been fetched until the run asks for the next. ``close`` sets ``reason``.

    What the data does in a fetch, such as augmenting at random, is thus left out. Its scan covers that.
    """

    def __init__(self) -> None:
        self.reason = ""
        self._roots: list[object] = []
        self._states: list[tuple[object, ...]] = []  # whole numbers and lengths, at the start of each turn
        self._fractions: list[list[float]] = []
        self._generators: list[_Generator] = []
        self._generators_state: bytes | None = None  # during a turn
        self._drawing_turns = 0
        self._branches = BranchWatch()
        self._in_turn = contextlib.ExitStack()

    def include(self, *roots: object) -> None:
        self._roots += roots

    def begin_turn(self, traces: bool) -> None:
        self.reason = self.reason or self._reason_so_far()
        if self.reason:
            return
        self._look()
        self._generators_state = self._read_generators()
        if traces:
            self._in_turn.enter_context(self._branches.watching())

    def end_turn(self) -> None:
        self._in_turn.close()
        if self._generators_state is not None:
            self._drawing_turns += self._generators_state != self._read_generators()
            self._generators_state = None

    def close(self) -> None:
        self.end_turn()
        if self._states and not self.reason:
            self._look()
            self.reason = self._reason_so_far() or reason_to_differ(list(self._branches.functions.values()))
        # The trial is about to check that nothing of the workload is left.
        self._roots.clear()
        self._generators.clear()
        self._branches.functions.clear()

    def _look(self) -> None:
        objects = list(objects_of(self._roots))
        numbers = list(numbers_in(objects))
        lengths = sum(len(item) for item in objects if isinstance(item, (list, dict, set, deque)))
        counters = [repr(item) for item in objects if type(item) is itertools.count]
        self._states.append((lengths, *counters, *(number for number in numbers if isinstance(number, int))))
        self._fractions.append([number for number in numbers if isinstance(number, float)])
        self._generators = [
            item for item in objects if isinstance(item, _Generator) and not isinstance(item, random.SystemRandom)
        ]

    def _read_generators(self) -> bytes:
        """PyTorch's are left out: dropout and noise draw from them, and change no memory."""
        return pickle.dumps((random.getstate(), np.random.get_state(), list(map(_state_of, self._generators))))

    def _reason_so_far(self) -> str:
        """What the first step sets up is no change."""
        if sum(before != after for before, after in itertools.pairwise(self._states[1:])) >= _TIMES:
            return prose.COUNTS_STEPS
        if any(map(_follows_schedule, zip(*self._fractions[1:], strict=False))):
            return prose.SCHEDULES_NUMBER
        return prose.DRAWS if self._drawing_turns >= _TIMES else ""


def _state_of(generator: _Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.getstate()


def _follows_schedule(readings: Sequence[float]) -> bool:
    """By equal steps or by equal factors, unlike a loss that is kept for the log."""
    values = [value for value, _ in itertools.groupby(readings)]
    if len(values) <= _TIMES or not all(map(math.isfinite, values)):
        return False
    first, second, third = values[-3:]
    is_linear = math.isclose(second - first, third - second, rel_tol=1e-6)
    is_geometric = first != 0 != second and math.isclose(second / first - 1, third / second - 1, rel_tol=1e-6)
    return is_linear or is_geometric

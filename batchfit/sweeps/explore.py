"""Choose which configurations to check: the heavy corner, one change at a time from it, and a seeded sample."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from batchfit.sweeps.analysis import differences, differs, is_heavier, reference_size
from batchfit.sweeps.check_log import CheckLog, Entry
from batchfit.sweeps.space import Parameter, Point

_MOST_NEIGHBOURS = 64
_CORNER_RESERVE = 2
# When the budget cannot screen every parameter, these wait. They are still measured, never assumed.
_SELDOM_MATTERS = re.compile(r"lr|learning_rate|seed|decay|momentum|warmup|epoch|beta|eps|patience|gamma|sched")


@dataclass
class Explorer:
    log: CheckLog
    batch_index: int | None
    seed: int

    def explore(self) -> None:
        log, space = self.log, self.log.space
        if space.count <= log.most:
            log.check([[point] for point in space.every_point()], "grid")
            return
        samples = log.most // 3
        top = tuple(parameter.ends[parameter.is_numeric] for parameter in space.parameters)
        anywhere = [self._with_batch_of(top, point) for point in space.sample(_MOST_NEIGHBOURS, "fallback")]
        if not (found := log.check([[top, *self._neighbours(top), *anywhere]], "corner")):
            return
        base = found[0]

        keep = samples + _CORNER_RESERVE
        varied = sorted(
            self._varied(), key=lambda index: bool(_SELDOM_MATTERS.search(space.parameters[index].path[-1]))
        )
        changes = log.check(self._changes(base[0], varied, _extremes), "screen", keep)
        # The largest value is not always the worst, and neither is the smallest.
        size = reference_size(log.valid)
        moving = {
            i for point, checked in changes if differs(base[1], checked, size) for i in differences(base[0], point)
        }
        choices = [index for index in varied if space.parameters[index].is_choice]
        inner = choices + [index for index in varied if index in moving and index not in choices]
        changes += log.check(self._changes(base[0], inner, _middles), "screen", keep)

        corner = self._combined(base, changes)
        log.check([[corner, *self._neighbours(corner)]], "corner", samples)
        log.check([[point] for point in space.sample(log.remaining, self.seed)], "sample")

    def _varied(self) -> list[int]:
        parameters = enumerate(self.log.space.parameters)
        return [index for index, parameter in parameters if parameter.count > 1 and index != self.batch_index]

    def _with_batch_of(self, source: Point, point: Point) -> Point:
        return point if self.batch_index is None else _changed(point, self.batch_index, source[self.batch_index])

    def _changes(
        self, base: Point, indices: list[int], values_of: Callable[[Parameter], list[object]]
    ) -> list[list[Point]]:
        """Round by round, so that a parameter with many values cannot use up the budget."""
        parameters = self.log.space.parameters
        columns = [
            [_changed(base, index, value) for value in values_of(parameters[index]) if value != base[index]]
            for index in indices
        ]
        return [
            [point, *self._neighbours(point, index)]
            for row in itertools.zip_longest(*columns)
            for index, point in zip(indices, row, strict=True)
            if point is not None
        ]

    def _neighbours(self, point: Point, changed: int | None = None) -> list[Point]:
        """Nearest first. A range that was just changed moves first; a choice that was just changed stays."""
        parameters = self.log.space.parameters

        def around(indices: list[int], farthest: int) -> Iterator[Point]:
            for steps in range(1, farthest + 1):
                moves = [(index, value) for index in indices for value in parameters[index].moved(point[index], steps)]
                moves.sort(key=lambda move: _distance(parameters[move[0]], point[move[0]], move[1]))
                yield from (_changed(point, index, value) for index, value in moves)

        own = [] if changed is None or parameters[changed].is_choice else [changed]
        others = [index for index in self._varied() if index != changed]
        # Validity is nearly always a matter of the architecture's whole numbers.
        likely = [i for i in others if parameters[i].levels and not _SELDOM_MATTERS.search(parameters[i].path[-1])]
        unlikely = [index for index in others if index not in likely]
        nearby = itertools.islice(itertools.chain(around(own, 12), around(likely, 16)), _MOST_NEIGHBOURS)
        return [*nearby, *around(unlikely, 1)]

    def _combined(self, base: Entry, changes: list[Entry]) -> Point:
        """Every parameter at the value that was heaviest on its own."""
        size, corner = reference_size(self.log.valid), base[0]
        best = dict.fromkeys(self._varied(), base[1])
        for point, checked in changes:
            # A change that needed a neighbour is taken whole or not at all.
            moved = differences(base[0], point)
            if moved and all(is_heavier(checked, best[index], size) for index in moved):
                for index in moved:
                    best[index], corner = checked, _changed(corner, index, point[index])
        return corner


def _extremes(parameter: Parameter) -> list[object]:
    return list(parameter.ends if parameter.is_numeric else parameter.levels or ())


def _middles(parameter: Parameter) -> list[object]:
    if not parameter.is_numeric:
        return []
    if parameter.levels is None:
        return [parameter.quantile(0.5)]
    return list(parameter.levels[1:-1]) if parameter.is_choice else [parameter.levels[len(parameter.levels) // 2]]


def _changed(point: Point, index: int, value: object) -> Point:
    return (*point[:index], value, *point[index + 1 :])


def _distance(parameter: Parameter, one: float, other: float) -> float:
    return abs(one - other) / (max(abs(one), abs(other)) or 1) if parameter.is_numeric else 1.0

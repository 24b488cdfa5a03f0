"""Choose which configurations to check: the heavy corner, changes from it, steps near it, and a seeded sample."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from batchfit.sweeps.analysis import differences, differs, effects, is_heavier, reference_size, weight
from batchfit.sweeps.check_log import CheckLog, Entry
from batchfit.sweeps.memory_steps import Suspicion, suspicions
from batchfit.sweeps.space import Parameter, Point, changed

_MOST_NEIGHBOURS = 64  # that stand by, in case the factory refuses a configuration
_CORNER_RESERVE = 2  # checks that screening leaves for the corner
_MOST_STARTS = 4  # after a corner that failed


@dataclass
class Explorer:
    log: CheckLog
    batch_index: int | None
    seed: int

    def explore(self) -> None:
        log = self.log
        space = self.log.space
        if space.count <= log.most:
            log.check([[point] for point in space.every_point()], "grid")
            return
        samples = log.most // 3
        top = tuple(parameter.ends[parameter.is_numeric] for parameter in space.parameters)
        if base := self._start(top, samples):
            changes = self._screen(base, keep=samples + _CORNER_RESERVE)
            corner = self._combined(base, changes)
            log.check([[corner, *self._neighbours(corner)]], "corner", samples)
            self._look_for_steps(keep=samples)
        if log.valid:
            log.check([[point] for point in space.sample(log.remaining, self.seed)], "sample")

    def _start(self, top: Point, keep: int) -> Entry | None:
        """The corner or a neighbour. Where that crashes, its neighbours would too, so any point that runs will do."""
        anywhere = [self._with_batch_of(top, point) for point in self.log.space.sample(_MOST_NEIGHBOURS, "fallback")]
        found = self.log.check([[top, *self._neighbours(top), *anywhere]], "corner")
        for _ in range(_MOST_STARTS):
            if found or not self.log.valid or self.log.remaining <= keep:
                break
            failed = [point for point, _ in self.log.valid]
            entry = self.log.check_first_accepted([point for point in anywhere if point not in failed], "neighbour")
            found = [entry] if entry and entry[1].is_measured else []
        return found[0] if found else None

    def _screen(self, base: Entry, keep: int) -> list[Entry]:
        log = self.log
        parameters = self.log.space.parameters

        def for_steps(changes: list[Entry]) -> int:
            return min(max(1, log.most // 6), len(self._suspicions(self._combined(base, changes))))

        varied = sorted(self._varied(), key=lambda index: parameters[index].seldom_matters)
        changes = log.check(self._changes(base[0], varied, _extremes), "screen", keep + for_steps([]))
        # The largest value is not always the worst, and neither is the smallest.
        size = reference_size(log.measured)
        moving = {
            i for point, checked in changes if differs(base[1], checked, size) for i in differences(base[0], point)
        }
        choices = [index for index in varied if parameters[index].is_choice]
        inner = choices + [index for index in varied if index in moving and index not in choices]
        return changes + log.check(self._changes(base[0], inner, _middles), "screen", keep + for_steps(changes))

    def _look_for_steps(self, keep: int) -> None:
        """Always from the heaviest configuration so far, so that two steps add up."""
        log = self.log
        tried = set[object]()
        size = reference_size(log.measured)
        corner: Entry | None = None
        while log.remaining > keep:
            # Beside one that fits at no size there is nothing to learn.
            for entry in sorted(log.measured, key=lambda entry: -weight(entry[1], size)):
                if entry[1].plan and (corner is None or is_heavier(entry[1], corner[1], size)):
                    corner = entry
            untried = [one for one in self._suspicions(corner[0]) if one.kind not in tried] if corner else []
            if not untried:
                return
            tried.add(untried[0].kind)
            log.check_first_accepted(untried[0].points, "step")

    def _suspicions(self, corner: Point) -> list[Suspicion]:
        space = self.log.space
        found = {effect.parameter: effect.direction for effect in effects(space, self.log.measured, self.batch_index)}
        directions = {index: found[space.parameters[index].name] for index in self._varied()}
        matter = {
            index: direction
            for index, direction in directions.items()
            if direction not in ("none", "unknown") or not space.parameters[index].seldom_matters
        }
        return suspicions(space.parameters, corner, matter)

    def _varied(self) -> list[int]:
        parameters = enumerate(self.log.space.parameters)
        return [index for index, parameter in parameters if parameter.count > 1 and index != self.batch_index]

    def _with_batch_of(self, source: Point, point: Point) -> Point:
        return point if self.batch_index is None else changed(point, self.batch_index, source[self.batch_index])

    def _changes(
        self, base: Point, indices: list[int], values_of: Callable[[Parameter], list[object]]
    ) -> list[list[Point]]:
        """Round by round, so that a parameter with many values cannot use up the budget."""
        parameters = self.log.space.parameters
        columns = [
            [changed(base, index, value) for value in values_of(parameters[index]) if value != base[index]]
            for index in indices
        ]
        return [
            [point, *self._neighbours(point, index)]
            for row in itertools.zip_longest(*columns)
            for index, point in zip(indices, row, strict=True)
            if point is not None
        ]

    def _neighbours(self, point: Point, fresh: int | None = None) -> list[Point]:
        """Nearest first. A range that was just changed moves first; a choice that was just changed stays."""
        parameters = self.log.space.parameters

        def around(indices: list[int], farthest: int) -> Iterator[Point]:
            for steps in range(1, farthest + 1):
                moves = [(index, value) for index in indices for value in parameters[index].moved(point[index], steps)]
                moves.sort(key=lambda move: _distance(parameters[move[0]], point[move[0]], move[1]))
                yield from (changed(point, index, value) for index, value in moves)

        own = [] if fresh is None or parameters[fresh].is_choice else [fresh]
        others = [index for index in self._varied() if index != fresh]
        # Validity is nearly always a matter of the architecture's whole numbers.
        likely = [i for i in others if parameters[i].levels and not parameters[i].seldom_matters]
        unlikely = [index for index in others if index not in likely]
        nearby = itertools.islice(itertools.chain(around(own, 12), around(likely, 16)), _MOST_NEIGHBOURS)
        return [*nearby, *around(unlikely, 1)]

    def _combined(self, base: Entry, changes: list[Entry]) -> Point:
        """Every parameter at the value that was heaviest on its own."""
        size = reference_size(self.log.measured)
        corner = base[0]
        best = dict.fromkeys(self._varied(), base[1])
        for point, checked in changes:
            # A change that needed a neighbour is taken whole or not at all.
            moved = differences(base[0], point)
            if moved and all(is_heavier(checked, best[index], size) for index in moved):
                for index in moved:
                    best[index] = checked
                    corner = changed(corner, index, point[index])
        return corner


def _extremes(parameter: Parameter) -> list[object]:
    return list(parameter.ends if parameter.is_numeric else parameter.levels or ())


def _middles(parameter: Parameter) -> list[object]:
    if not parameter.is_numeric:
        return []
    if parameter.levels is None:
        return [parameter.quantile(0.5)]
    return list(parameter.levels[1:-1]) if parameter.is_choice else [parameter.levels[len(parameter.levels) // 2]]


def _distance(parameter: Parameter, one: float, other: float) -> float:
    return abs(one - other) / (max(abs(one), abs(other)) or 1) if parameter.is_numeric else 1.0

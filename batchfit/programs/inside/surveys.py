"""Batches that come ready-made, from a generator, a list or a loader. Each trial reads them once, for the worst."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePath

from batchfit.core.extremes import Tail
from batchfit.data.batch_survey import BatchSurvey, KeptBatch
from batchfit.data.scan import shows_one_shape
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.programs.inside.steering import Steering
from batchfit.recording.loops import Loop, Pass

_ENDLESS_DRAWS = 5000  # of a generator with no end, whose tail is extrapolated
_MOST_UNSURVEYED = 64  # turns; a loop that is not ready for its survey by then runs no model
_LONG_RUN = 1_000_000  # batches, where the run's length is not known
_SECOND_TRY = 1 / 8  # of the time, for batches that an earlier trial could not read to their end
_SECONDS_FOR_LIKE_PASSES = 3.0  # in each trial; they may read the same data, with another seed
_OTHER_COUNT = 1.1
_ALIKE, _TOO_MANY = b"alike", b"too many"  # what a slow survey tells later trials
_UNREAD = (
    "The batches at {where} were not read to their end in {seconds:g} s; later ones may be larger. Raise scan_seconds."
)


@dataclass
class Surveyed:
    """Of one loop."""

    batches: BatchSurvey
    origin: object = None  # what its latest pass reads from
    is_read: bool = False
    length: int | None = None
    worst: list[KeptBatch] = field(default_factory=list)
    pass_starts_at: int = 0  # among the weights
    outlines: set[tuple[int, int]] = field(default_factory=set)  # each pass's count of batches and its top weight
    seconds: float = 0.0
    has_missed_pass: bool = False

    @property
    def has_shards(self) -> bool:
        """Other shuffles of the same data give packed batches another top, and a few more or fewer."""
        counts = [count for count, _ in self.outlines]
        has_other_top = self.batches.size_axis is not None and len({top for _, top in self.outlines}) > 1
        return has_other_top or max(counts, default=0) > _OTHER_COUNT * min(counts, default=0)


class Surveys:
    def __init__(
        self,
        steering: Steering,
        scans: dict[str, bytes],
        seconds: float,
        scanning: Callable[[], AbstractContextManager],
    ) -> None:
        self._steering = steering
        self._recording = steering.recording
        self._scans = scans
        self._seconds = seconds
        self._scanning = scanning
        self._by_loop: dict[Loop, Surveyed] = {}

    def begin_pass(self, loop: Loop, origin: object) -> Surveyed:
        """A pass that reads from elsewhere, as from another file, is surveyed too."""
        if (found := self._by_loop.get(loop)) is None:
            found = self._by_loop[loop] = Surveyed(BatchSurvey(self._recording.request.size))
        elif origin != found.origin and found.is_read:
            if found.seconds < (self._seconds if found.has_shards else _SECONDS_FOR_LIKE_PASSES):
                found.is_read = False
                found.length = None
                found.pass_starts_at = len(found.batches.weights)
            else:
                found.has_missed_pass = True
        found.origin = origin
        return found

    def has_unread_shards(self, loop: Loop) -> bool:
        found = self._by_loop.get(loop)
        return bool(found and found.has_shards and found.worst and (found.has_missed_pass or loop.skipped_passes))

    def is_due(self, run: Pass) -> bool:
        """Once the program's counts have shown where the loop ends. Until then, no loop around it jumps."""
        loop = run.loop
        # Shards, or the like, are no batches: what a loop inside takes from them is.
        if self._by_loop[loop].is_read or not loop.works or run.has_other_batches:
            return False
        around = self._passes_around(loop) if loop.driver else []
        is_unread = loop.is_being_read or any(one.loop.is_being_read and not one.length for one in around)
        if not is_unread or loop.turns >= _MOST_UNSURVEYED:
            return True
        for one in around:
            one.loop.prove()
        return False

    def see(self, run: Pass, batch: object) -> None:
        """One that is served before the survey, and cannot be read again."""
        found = self._by_loop[run.loop]
        if not found.is_read and not run.has_other_batches and run.index < _MOST_UNSURVEYED:
            found.batches.add(batch)

    def read(self, run: Pass, items: Iterator[object], is_endless: bool) -> int | None:
        """How many there were, if it got to their end."""
        loop = run.loop
        found = self._by_loop[loop]
        survey = found.batches
        before = len(survey.weights)
        turns_left = self._turns_left(loop)
        # A ``for`` loop over a generator has no length or end but what this finds.
        needs_end = not loop.is_over_data_loader and loop.driver is None
        has_no_bound = turns_left == math.inf
        is_brief = self._recording.request.scouts and not (needs_end and has_no_bound)  # later trials read them all
        most = _ENDLESS_DRAWS if is_brief or (is_endless and has_no_bound) else max(_ENDLESS_DRAWS, turns_left)
        found.is_read = True
        started = time.monotonic()
        is_whole = self._read(loop, items, survey, found.pass_starts_at + most, may_stop=not needs_end)
        found.seconds += time.monotonic() - started
        if is_whole:
            own = survey.weights[found.pass_starts_at :]
            found.outlines.add((len(own), max(own, default=0)))
        self._take_worst(loop, found)

        # Padded batches of finite data are bounded by its longest sample. Packed ones change with every shuffle.
        passes = self._recording.earlier.passes.get(loop.name, 1)
        notes = self._recording.notes
        if found.worst and not is_brief and (not is_whole or (survey.size_axis is None and passes > 1)):
            in_pass = len(survey.weights) - found.pass_starts_at
            draws = passes * in_pass if is_whole else min(turns_left, _LONG_RUN)
            notes.stretch = max(notes.stretch, Tail.of(survey.weights).extreme(draws) / max(survey.weights))
        return len(survey.weights) - before if is_whole else None

    def set_length(self, run: Pass, length: int) -> None:
        run.length = run.levels.length = self._by_loop[run.loop].length = length

    def _take_worst(self, loop: Loop, found: Surveyed) -> None:
        worst = found.batches.worst()
        if list(map(id, worst)) != list(map(id, found.worst)):
            loop.worst_count = len(worst)
            loop.prove()
        found.worst = worst
        if loop.driver:
            loop.driver.hides_data = loop.driver.draws_samples = False
        if worst and loop.trains:
            self._recording.notes.shapes = BatchShapes().with_drawn_costs(found.batches.shares()), BatchShapes()

    def _turns_left(self, loop: Loop) -> float:
        """At most, in the real run."""
        if not loop.driver:
            return min(loop.turns_until_ends(), default=math.inf)
        return math.prod(run.length or math.inf for run in self._passes_around(loop))

    def _passes_around(self, loop: Loop) -> list[Pass]:
        return [run for run in self._recording.course.open_passes() if loop in run.loop.inner]

    def _read(self, loop: Loop, items: Iterator[object], survey: BatchSurvey, most: float, may_stop: bool) -> bool:
        """Whether that was all of them. It ``may_stop`` where they are all alike."""
        key = f"the batches of ({loop.name}) 0"
        if self._scans.get(key) == _ALIKE:
            return False
        seconds = self._seconds * (_SECOND_TRY if self._scans.get(key) == _TOO_MANY else 1)
        with self._scanning():
            started = time.monotonic()
            for batch in items:
                survey.add(batch)
                spent = time.monotonic() - started
                is_overdue = spent > seconds
                if len(survey.weights) >= most:
                    return False
                if may_stop and survey.is_alike and shows_one_shape(len(survey.weights), spent, is_overdue):
                    self._scans[key] = _ALIKE
                    return False
                if is_overdue:
                    self._scans[key] = _TOO_MANY
                    self._recording.notes.unseen.append(_UNREAD.format(where=loop.where, seconds=self._seconds))
                    return False
        return True


def origin_of(values: Iterable[object]) -> object:
    """Differs if they name other data. It keeps none of them alive, so a new one may take an old one's address."""

    def plain(parts: Iterable[object]) -> list[object]:
        return [part for part in parts if isinstance(part, (int, str, PurePath))]

    values = list(values)
    others = [value for value in values if not plain([value])]
    lengths = [len(value) for value in others if isinstance(value, (list, tuple, dict))]
    return plain(values), lengths, [(id(value), plain(getattr(value, "__dict__", {}).values())) for value in others]

"""Batches that come ready-made, from a generator, a list or a loader. Each trial reads them once, for the worst."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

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
_ALIKE, _TOO_MANY = b"alike", b"too many"  # what a slow survey tells later trials
_UNREAD = (
    "The batches at {where} were not read to their end in {seconds:g} s; later ones may be larger. Raise scan_seconds."
)


class Surveys:
    def __init__(
        self,
        steering: Steering,
        scans: dict[str, bytes],
        seconds: float,
        scanning: Callable[[], AbstractContextManager],
    ) -> None:
        self.worst: dict[str, list[KeptBatch]] = {}  # by loop, once it has been surveyed
        self.lengths: dict[str, int] = {}
        self._steering = steering
        self._recording = steering.recording
        self._scans = scans
        self._seconds = seconds
        self._scanning = scanning
        self._begun: dict[str, BatchSurvey] = {}

    def is_due(self, run: Pass) -> bool:
        """Once the program's counts have shown where the loop ends. Until then, no loop around it jumps."""
        loop = run.loop
        # Shards, or the like, are no batches: what a loop inside takes from them is.
        if loop.name in self.worst or not loop.works or run.has_other_batches:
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
        if run.loop.name not in self.worst and not run.has_other_batches and run.index < _MOST_UNSURVEYED:
            self._begun.setdefault(run.loop.name, BatchSurvey(self._recording.request.size)).add(batch)

    def read(self, run: Pass, items: Iterator[object], is_endless: bool) -> BatchSurvey | None:
        """None unless that was all of them."""
        loop = run.loop
        survey = self._begun.pop(loop.name, None) or BatchSurvey(self._recording.request.size)
        turns_left = self._turns_left(loop)
        # A ``for`` loop over a generator has no length or end but what this finds.
        needs_end = not loop.is_over_data_loader and loop.driver is None
        has_no_bound = turns_left == math.inf
        is_brief = self._recording.request.scouts and not (needs_end and has_no_bound)  # later trials read them all
        most = _ENDLESS_DRAWS if is_brief or (is_endless and has_no_bound) else max(_ENDLESS_DRAWS, turns_left)
        is_whole = self._read(loop, items, survey, most, may_stop=not needs_end)
        worst = self.worst[loop.name] = survey.worst()
        self._steering.set_worst_count(loop, len(worst))
        if loop.driver:
            loop.driver.hides_data = loop.driver.draws_samples = False
        notes = self._recording.notes
        if worst and loop.trains:
            notes.shapes = BatchShapes().with_drawn_costs(survey.shares()), BatchShapes()

        # Padded batches of finite data are bounded by its longest sample. Packed ones change with every shuffle.
        passes = self._recording.earlier.passes.get(loop.name, 1)
        if worst and not is_brief and (not is_whole or (survey.size_axis is None and passes > 1)):
            draws = passes * len(survey.weights) if is_whole else min(turns_left, _LONG_RUN)
            notes.stretch = max(notes.stretch, Tail.of(survey.weights).extreme(draws) / max(survey.weights))
        return survey if is_whole else None

    def set_length(self, run: Pass, length: int) -> None:
        run.length = run.levels.length = self.lengths[run.loop.name] = length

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

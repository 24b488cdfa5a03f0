"""Batches that come ready-made, from a generator, a list or a loader. Each trial reads them once, for the worst."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePath

from batchfit.core.extremes import Tail
from batchfit.data.batch_reading import ReadingEnd, read_batches
from batchfit.data.batch_survey import BatchSurvey, KeptBatch
from batchfit.data.scan_clock import ScanClock
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.programs.inside.rereading import Rereading
from batchfit.recording.loops import Loop, Pass
from batchfit.recording.recording import Recording

_ENDLESS_DRAWS = 5000  # of a generator with no end, whose tail is extrapolated
_MOST_UNSURVEYED = 64  # turns; a loop that is not ready for its survey by then runs no model
_LONG_RUN = 1_000_000  # batches, where the run's length is not known
_SECOND_TRY = 1 / 8  # of the time, for batches that an earlier trial could not read to their end
_SECONDS_FOR_LIKE_PASSES = 3.0  # in each trial; they may read the same data, with another seed
_OTHER_COUNT = 1.1
_PLAIN = (int, str, PurePath)
_MOST_NAMES = 4096  # of files, in a list
_UNREAD = (
    "The batches at {where} were not read to their end in {seconds:g} s; later ones may be larger. Raise scan_seconds."
)


@dataclass
class Surveyed:
    """Of one loop."""

    batches: BatchSurvey
    rereading: Rereading
    origin: object = None  # what its latest pass reads from
    is_read: bool = False
    length: int | None = None
    worst: list[KeptBatch] = field(default_factory=list)
    pass_starts_at: int = 0  # among the weights
    _outlines: set[tuple[int, int]] = field(default_factory=set)  # each pass's count of batches and its top weight

    def add_whole_pass(self) -> None:
        """Other shuffles of the same data give packed batches another top, and a few more or fewer."""
        own = self.batches.weights[self.pass_starts_at :]
        self._outlines.add((len(own), max(own, default=0)))
        counts, tops = zip(*self._outlines, strict=True)
        has_other_top = self.batches.size_axis is not None and len(set(tops)) > 1
        self.rereading.has_shards = has_other_top or max(counts) > _OTHER_COUNT * min(counts)


class Surveys:
    def __init__(self, recording: Recording, seconds: float, scanning: Callable[[], AbstractContextManager]) -> None:
        self.found_alike = set(recording.earlier.alike_batches)
        self.found_too_many = set(recording.earlier.too_many_batches)
        self._recording = recording
        self._seconds = seconds
        self._scanning = scanning
        self._by_loop: dict[Loop, Surveyed] = {}

    def begin_pass(self, loop: Loop, origin: object) -> Surveyed:
        """A pass that reads from elsewhere, as from another file, is surveyed too."""
        found = self._by_loop.get(loop)
        loop.repeats_data = found is not None and origin == found.origin
        if found is None:
            rereading = Rereading(self._seconds, _SECONDS_FOR_LIKE_PASSES)
            found = self._by_loop[loop] = Surveyed(BatchSurvey(self._recording.request.size), rereading)
        elif not loop.repeats_data and found.is_read and found.rereading.claim_pass():
            found.is_read = False
            found.length = None
            found.pass_starts_at = len(found.batches.weights)
        found.origin = origin
        return found

    def has_unread_shards(self, loop: Loop) -> bool:
        found = self._by_loop.get(loop)
        has_skipped_one = loop.skipped_passes > 0 or loop.has_unopened_passes
        return bool(found and found.worst and found.rereading.leaves_shards_unread(has_skipped_one))

    def is_due(self, run: Pass) -> bool:
        """Once the program's counts have shown where the loop ends. Until then, no loop around it jumps."""
        loop = run.loop
        # Shards, or the like, are no batches: what a loop inside takes from them is.
        if self._by_loop[loop].is_read or not loop.works or run.has_opened_loader:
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
        if not found.is_read and not run.has_opened_loader and run.index < _MOST_UNSURVEYED:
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
        is_whole = self._read(loop, items, found.pass_starts_at + most - before, needs_end)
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
        if worst and not found.worst and len(loop.passes) == 1:
            loop.surveyed_at = loop.turns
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

    def _read(self, loop: Loop, items: Iterator[object], most: float, needs_end: bool) -> bool:
        """Whether that was all of them."""
        if loop.name in self.found_alike:
            return False
        found = self._by_loop[loop]
        clock = ScanClock(loop.where, self._seconds * (_SECOND_TRY if loop.name in self.found_too_many else 1))
        with self._scanning():
            end = read_batches(items, found.batches.add, clock, most, needs_end)
        found.rereading.add(clock.seconds)
        if end is ReadingEnd.WHOLE:
            found.add_whole_pass()
        elif end is ReadingEnd.ONE_SHAPE:
            self.found_alike.add(loop.name)
        elif end is ReadingEnd.OVERDUE:
            self.found_too_many.add(loop.name)
            self._recording.notes.unseen.append(_UNREAD.format(where=loop.where, seconds=self._seconds))
        return end is ReadingEnd.WHOLE


def origin_of(values: Iterable[object]) -> object:
    """Differs if they name other data. It keeps none of them alive, so a new one may take an old one's address."""
    values = list(values)
    others = [value for value in values if not plain_values([value])]
    lengths = [len(value) for value in others if isinstance(value, (list, tuple, dict))]
    return (
        plain_values(values),
        lengths,
        [(id(value), plain_values(getattr(value, "__dict__", {}).values())) for value in others],
    )


def plain_values(values: Iterable[object]) -> list[object]:
    """Numbers and names, and copies of short lists of them."""
    return [copy.copy(value) for value in values if isinstance(value, _PLAIN) or _is_short_and_plain(value)]


def _is_short_and_plain(value: object) -> bool:
    if not isinstance(value, (list, tuple)) or len(value) > _MOST_NAMES:
        return False
    return all(isinstance(item, _PLAIN) for item in value)

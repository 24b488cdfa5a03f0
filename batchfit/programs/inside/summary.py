"""What only the stand-ins for a program's loaders and lines know: for its recording, and for the caller."""

from collections.abc import Iterator
from dataclasses import replace

from batchfit.core.requests import DataFacts
from batchfit.data.profile import partial_scan_warning, shapes_of
from batchfit.devices.kinds import kind_of
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.programs.inside.device_choice import DeviceChoice
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.steering import Steering
from batchfit.programs.reach import Reach
from batchfit.programs.records import Report
from batchfit.programs.source_clocks import lines_that_follow_the_clock
from batchfit.recording.loops import SMALL_SIZE
from batchfit.report import messages
from batchfit.report.text import listed_places, place
from batchfit.verdict.lessons import lessons_of


class Summary:
    def __init__(self, steering: Steering, loaders: Loaders, tracer: LineTracer, devices: DeviceChoice) -> None:
        self._steering = steering
        self._recording = steering.recording
        self._course = steering.recording.course
        self._loaders = loaders
        self._tracer = tracer
        self._devices = devices

    def add_notes(self) -> None:
        """Before the verdict."""
        notes = self._recording.notes
        main = self._course.main_loop
        notes.facts = self._facts()
        self._course.light_lines = self._light_lines()
        # A generator's own loop goes in step with the one that takes from it, and the data may be known to either.
        in_step = filter(None, [main, main and main.driver])
        feed = next((self._loaders.feeds[loop.name] for loop in in_step if loop.name in self._loaders.feeds), None)
        if feed and feed.scan:
            length = notes.facts.length if notes.facts.keeps_last_batch else None
            notes.shapes = shapes_of([feed.scan], length), BatchShapes()
        if main and (spread := self._recording.spread_of(main)) and spread.quantiles:
            shares = tuple(cost / spread.tail.top for cost in spread.quantiles)
            notes.shapes = notes.shapes[0].with_drawn_costs(shares), notes.shapes[1]
        elif any(loop.trains and loop.draws for loop in self._course.working_loops):
            notes.shapes = replace(notes.shapes[0], has_rare_draws=True), notes.shapes[1]
        notes.assumptions += self._assumptions()
        notes.unseen += self._unseen()
        notes.stretch = max([notes.stretch, *(one.scan.stretch for one in self._loaders.feeds.values() if one.scan)])
        self._recording.samples = self._samples()

    def completed(self, report: Report) -> Report:
        course = self._course
        main = self._course.main_loop
        steps = self._steps()
        earlier_scans = self._recording.earlier.scans
        learned = replace(
            lessons_of(self._recording),
            scans={key: scan for key, scan in self._loaders.scans.items() if earlier_scans.get(key) != scan},
            alike_batches=self._loaders.surveys.found_alike,
            too_many_batches=self._loaders.surveys.found_too_many,
            main_loader=self._loaders.descriptions.get(main.name, "") if main else "",
        )
        run = course.loader
        is_on_small_batch = run and not run.is_full and not run.was_exhausted and run.loop.was_lightened
        return replace(
            report,
            world_size=max(report.world_size, self._steering.world_size),
            reply=replace(report.reply, trial=replace(report.reply.trial, steps=steps)),
            facts=self._recording.notes.facts,
            learned=learned,
            epochs=self._epochs(),
            full_size_steps=steps * main.full_turns // max(1, main.turns) if main else steps,
            unproved=tuple(self._unproved()),
            has_moved_counters=self._steering.foresight.counters.has_moved,
            shapes=tuple(sorted(self._steering.largest_inputs.values())),
            altered=tuple(course.altered),
            lightened_last=run.loop.name if run and is_on_small_batch else None,
            lines=frozenset(self._tracer.lines()),
            settled_lines=frozenset(self._steering.settled_lines()),
            model_names=frozenset(self._steering.model_names),
            model_lines=frozenset(self._steering.model_lines),
            ticks=tuple(self._steering.clock.ticks),
        )

    def _steps(self) -> int:
        main = self._course.main_loop
        return len(self._recording.steps) or (main.turns if main else self._recording.work)

    def _samples(self) -> int:
        total = 0
        for loop in self._course.working_loops:
            if not loop.inner:
                size = loop.batch_size or self._recording.request.size
                total += loop.full_turns * size + (loop.turns - loop.full_turns) * min(SMALL_SIZE, size)
        return total or self._steps() * self._recording.request.size

    def _unproved(self) -> list[str]:
        if not any(loop.was_lightened for loop in self._course.loops.values()):
            return []
        marks = self._course.novelty.unproved().items()
        return [
            mark.where
            for key, mark in marks
            if (mark.excess[1] if mark.excess else key not in self._course.light_lines)
        ]

    def _light_lines(self) -> set[str]:
        novelty = self._course.novelty
        reach = Reach(self._tracer.sources.values(), (), self._steering.model_lines, (), self._steering.model_names)
        lines = {
            place(file, line): (file, line)
            for file, source in self._tracer.sources.items()
            for line in source.eventful_lines
        }
        return {
            key for key in (*novelty.unproved(), *novelty.awaited) if key in lines and not reach.is_heavy(lines[key])
        }

    def _epochs(self) -> int:
        """A loop over the micro-batches of one step makes no epochs."""
        main = self._course.main_loop
        if main is None or (main.is_range and 0 < self._recording.optimizer_steps <= len(main.passes)):
            return 1
        return len(main.passes)

    def _facts(self) -> DataFacts:
        main = self._course.main_loop
        size = self._recording.request.size
        if not main or main.batch_size not in (size, size // self._steering.world_size):
            return DataFacts(size_may_be_budget=not main or main.batch_size in (None, 1))
        if not main.current or not main.current.length:
            return DataFacts()
        scan = self._loaders.feeds[main.name].scan
        most = main.current.length * size
        is_exact = scan is not None and scan.length is not None and abs(scan.length - most) < size
        return DataFacts(scan.length if scan and is_exact else most, self._loaders.keeps_last_batch[main.name])

    def _assumptions(self) -> Iterator[str]:
        for name, feed in self._loaders.feeds.items():
            if feed.scan and feed.scan.heaviest and len(feed.scan.weights):
                heaviest = feed.scan.heaviest.distinct_champions()[0]
                sample = f"sample {heaviest.position} ({heaviest.shapes}) of {self._course.loops[name].where}"
                yield messages.WORST_BATCH.format(sample=sample)

    def _unseen(self) -> Iterator[str]:
        for loop in self._course.working_loops:
            feed = self._loaders.feeds.get(loop.name)
            if feed and feed.error:
                yield _worst_not_served(loop.where, f"its data could not be scanned ({feed.error})")
            elif feed and feed.scan and not feed.scan.complete:
                yield partial_scan_warning(loop.where, feed.scan, feed.seconds)
            elif self._loaders.has_unread_shards(loop):
                yield _worst_not_served(loop.where, "its passes read different data, and not all were scanned in time")
        for where in sorted(self._loaders.read_elsewhere):
            yield _worst_not_served(where, "another thread reads it")
        if places := self._following_the_clock():
            yield (
                f"The model's input at {listed_places(places)} follows the time that has passed, which a trial cannot "
                "move on. Make it follow the count of steps while the size is found."
            )
        measured = self._recording.device.name
        if others := sorted(name for name in self._devices.used if name != measured and not kind_of(name).is_host):
            yield f"Only {measured} was measured and capped, but the program also uses {', '.join(others)}."

    def _following_the_clock(self) -> list[str]:
        if not (self._recording.request.validation and self._course.altered):
            return []
        places = []
        for file, source in self._tracer.sources.items():
            if model_lines := {line for name, line in self._steering.model_lines if name == file}:
                lines = lines_that_follow_the_clock(source, model_lines, self._steering.model_names)
                places += [place(file, line) for line in lines]
        return places


def _worst_not_served(loop: str, reason: str) -> str:
    return f"The worst batch of {loop} was not tried, because {reason}. Larger batches than those seen may come."

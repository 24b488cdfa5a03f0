"""What one process of a program has to report at the end of a trial."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch.distributed as dist

from batchfit.core.heap import HeapGrowth
from batchfit.core.records import Outcome, Trial
from batchfit.core.requests import DataFacts, Failure, TrialReply
from batchfit.core.units import format_bytes
from batchfit.data.profile import shapes_of
from batchfit.devices.base import Device
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.loops import Loop
from batchfit.programs.inside.novelty import MEMORY
from batchfit.programs.inside.pace import Pace, world_size
from batchfit.programs.inside.projection import Projection, project
from batchfit.programs.inside.recorder import SMALL_BATCHES, ProgramRecorder
from batchfit.programs.inside.replaying import replayed
from batchfit.programs.records import Inputs, Learned, Line, Order, Report
from batchfit.programs.source_lines import Reach
from batchfit.report import messages
from batchfit.report import programs as prose
from batchfit.report.findings import memory_taken
from batchfit.trial.control import Control
from batchfit.trial.heap_watch import outgrown
from batchfit.trial.replaying import Judgement, over_cap

_PILE_FILL = 0.98  # of the cap: what is computed has none of the allocator's waste
_WORTH_A_WARNING = 0.01  # of the budget
_CPU_NOISE_BYTES = 4096


class Summary:
    def __init__(
        self,
        order: Order,
        learned: Learned,
        pace: Pace,
        recorder: ProgramRecorder,
        loaders: Loaders,
        tracer: LineTracer,
    ) -> None:
        self.device: Device | None = None
        self.control: Control | None = None
        self.devices_used: set[str] = set()
        self.lines_by_place: dict[str, Line] = {}
        self.exit_status: object = None
        self.world_size = 1
        self._order, self._learned, self._pace = order, learned, pace
        self._recorder, self._loaders, self._tracer = recorder, loaders, tracer

    def real_seconds(self) -> float:
        """A low estimate of the real run's time."""
        passes = self._order.learned.passes
        return sum(
            min(loop.full_seconds) * (loop.current.length or 0) * passes.get(loop.name, 1)
            for loop in self._pace.loops.values()
            if loop.full_seconds and loop.current and not loop.inner and not loop.driver
        )

    def report(self, failure: Failure | None, was_stopped: bool, inputs: Inputs) -> Report:
        order, recorder, learned, pace = self._order, self._recorder, self._learned, self._pace
        if recorder.work and not self.device and not failure:
            used = ", ".join(sorted(self.devices_used)) or "none"
            message = prose.WRONG_DEVICE.format(wanted=order.learned.device, used=used)
            failure = Failure(Outcome.ERROR, message, bad_input=True)
        if self.exit_status and not was_stopped and recorder.work and not failure:
            # The caller has the output, with the error that the program printed.
            failure = Failure(Outcome.ERROR, prose.exit_status(self.exit_status, ""), symptom=True)
        learned.reached_end, learned.compiles = not was_stopped, recorder.compilations > 0
        learned.has_optimizer, learned.marks = recorder.optimizer_steps > 0, pace.novelty.marks_to_hand_on()
        learned.piles = dict(pace.route.piles)
        learned.device = self.device.spec.kind if self.device and recorder.work else None
        learned.scans = {key: scan for key, scan in learned.scans.items() if order.learned.scans.get(key) != scan}
        main, unproved = self._main_loop(), self._unproved()
        steps = len(recorder.recording.steps) or (main.turns if main else recorder.work)
        learned.scouted_steps = main.turns // main.turns_per_step if main else 0
        learned.main_loader = self._loaders.descriptions.get(main.name, "") if main else ""
        reply = self._reply(failure, was_stopped, main, steps)
        for name in learned.piles:  # which are built or computed, and need no visit
            learned.marks.pop(MEMORY + name, None)
        return Report(
            rank=dist.get_rank() if world_size() > 1 else int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))),
            world_size=max(self.world_size, world_size()),
            reply=reply,
            facts=self._facts(main),
            learned=learned,
            device=self.device.spec.name if self.device else "",
            epochs=len(main.passes) if main else 1,
            steps=steps,
            full_size_steps=steps * main.full_turns // max(1, main.turns) if main else steps,
            has_worked=recorder.work > 0,
            was_stopped=was_stopped,
            unproved=(*unproved, *(mark.where for mark in pace.novelty.outgrown())),
            is_surprised=bool(unproved),
            shapes=tuple(sorted(recorder.largest_inputs.values())),
            altered=tuple(pace.altered),
            lightened_last=run.loop.name if (run := pace.loader) and self._is_on_small_batch() else None,
            lines=frozenset(self._tracer.lines()),
            model_lines=frozenset(recorder.model_lines),
            inputs=inputs,
        )

    def _is_on_small_batch(self) -> bool:
        run = self._pace.loader
        return bool(run and not run.is_full and not run.was_exhausted and run.loop.was_lightened)

    def _main_loop(self) -> Loop | None:
        loops = [loop for loop in self._pace.loops.values() if loop.works and not loop.inner]
        return max(loops, key=lambda loop: (loop.trains, loop.turns), default=None)

    def _unproved(self) -> list[str]:
        if not any(loop.was_lightened for loop in self._pace.loops.values()):
            return []
        reach = Reach(self._tracer.sources.values(), (), self._recorder.model_lines)
        marks, lines = self._pace.novelty.unproved(), self.lines_by_place
        return [mark.where for key, mark in marks.items() if key not in lines or reach.is_heavy(lines[key])]

    def _facts(self, main: Loop | None) -> DataFacts:
        size, ranks = self._order.request.size, self.world_size
        if not main or not main.current or not main.current.length or main.batch_size not in (size, size // ranks):
            return DataFacts()
        scan, most = self._loaders.feeds[main.name].scan, main.current.length * size
        is_exact = scan is not None and scan.length is not None and abs(scan.length - most) < size
        return DataFacts(scan.length if scan and is_exact else most, self._loaders.keeps_last_batch[main.name])

    def _reply(self, failure: Failure | None, was_stopped: bool, main: Loop | None, steps: int) -> TrialReply:
        request, recorder, device, control = self._order.request, self._recorder, self.device, self.control
        trial = Trial(request.size, Outcome.FIT, steps, pid=os.getpid(), validation=request.validation)
        trial = replace(trial, accumulation_steps=request.accumulation_steps)
        if not device or not control:
            return TrialReply(trial, failure)
        judgement, projection = Judgement(), Projection({})
        if failure is None or not failure.ruins_process:
            recorder.finish()
            if device.spec.kind == "cpu":
                recorder.recording.add_queues(self._loaders.queues.total().all_bytes, device.unused_bytes())
            noise = _CPU_NOISE_BYTES if device.spec.kind == "cpu" else 0
            projection = project(
                self._pace.loops.values(), recorder.recording.phase_bytes, self._order, self._learned, noise
            )
        recording, piled = recorder.recording, {}
        if projection.pile_bytes:
            unpiled = recorder.unpiled_phase_bytes
            piled = {name: used - unpiled.get(name, 0) for name, used in projection.phase_bytes.items()}
        # These would bend the lines that the search draws, as they mix batches of two sizes.
        piled |= {name: used for name, used in projection.phase_bytes.items() if SMALL_BATCHES in name}
        is_piling = projection.pile_bytes > _WORTH_A_WARNING * (control.budget_bytes or 0)
        if failure is None and (failure := self._rejection(projection, control, device)) is None:
            judgement = replayed(
                recorder, control, device, request, self._shapes(main), projection if is_piling else None
            )
            failure = judgement.failure
        added = max(projection.phase_bytes.values(), default=0) if projection.missing_bytes else 0
        peak = max(recording.peak_bytes or 0, added) or None
        trial = replace(
            trial,
            outcome=failure.outcome if failure else Outcome.FIT,
            message=failure.message if failure else "",
            peak_bytes=peak,
            rank_peak_bytes=(peak,),
            samples=sum(map(self._samples, self._pace.loops.values())) or steps * request.size,
            budget_bytes=control.budget_bytes,
            cap_bytes=control.cap_bytes,
            phase_bytes=projection.phase_bytes,
            piled_bytes=piled,
            forecast_size=judgement.forecast,
        )
        warnings = [*filter(None, [judgement.warning]), *self._warnings(projection, was_stopped, device, control)]
        return TrialReply(
            trial,
            failure,
            recording.memory,
            tuple(self._assumptions()),
            tuple(warnings) if request.validation and not failure else (),
            memory_taken(device.spec.name, *device.taken_bytes()),
            has_batch_norm=recording.has_batch_norm,
            needs_two_samples=recording.needs_two_samples,
            host_size_limit=self._loaders.queues.size_limit(),
            meetings=recording.meetings,
            others_bytes=device.taken_bytes()[1],
            heap_growth=self._heap_growth,
        )

    def _samples(self, loop: Loop) -> int:
        if not loop.works or loop.inner:
            return 0
        size = loop.batch_size or self._order.request.size
        return loop.full_turns * size + (loop.turns - loop.full_turns) * min(2, size)

    def _shapes(self, main: Loop | None) -> BatchShapes:
        feed = self._loaders.feeds.get(main.name) if main else None
        if not feed or not feed.scan:
            return BatchShapes()
        facts = self._facts(main)
        return shapes_of([feed.scan], facts.length if facts.keeps_last_batch else None)

    def _rejection(self, projection: Projection, control: Control, device: Device) -> Failure | None:
        cap = control.cap_bytes
        if failure := over_cap(self._recorder, self._recorder.all_events, control, device):
            return failure
        # A probe's piles follow its own, larger, number of steps, so only a validation fails by them.
        peak = max(projection.phase_bytes.values(), default=0)
        if cap and self._order.request.validation and projection.missing_bytes and peak > _PILE_FILL * cap:
            loop, pile = max(projection.missing_bytes.items(), key=lambda entry: entry[1])
            figures = {"pile": format_bytes(pile), "peak": format_bytes(peak), "cap": format_bytes(cap)}
            return Failure(Outcome.OUT_OF_MEMORY, prose.PILE_DOES_NOT_FIT.format(loop=loop, **figures))
        failure = outgrown(self._heap_growth, self._order.request, peak, control.budget_bytes)
        return failure or self._loaders.queues.failure()

    @cached_property
    def _heap_growth(self) -> HeapGrowth | None:
        """Once the trial is over."""
        main = self._main_loop()
        return self._recorder.heap.growth(self._order.request, self._facts(main), self._shapes(main))

    def _assumptions(self) -> Iterator[str]:
        for name, feed in self._loaders.feeds.items():
            if feed.scan and feed.scan.heaviest and len(feed.scan.weights):
                heaviest = feed.scan.heaviest.distinct_champions()[0]
                sample = f"sample {heaviest.position} ({heaviest.shapes}) of {self._pace.loops[name].where}"
                yield messages.WORST_BATCH.format(sample=sample)

    def _warnings(self, projection: Projection, was_stopped: bool, device: Device, control: Control) -> Iterator[str]:
        recording, budget = self._recorder.recording, control.budget_bytes or 0
        for loop in (loop for loop in self._pace.loops.values() if loop.works):
            feed = self._loaders.feeds.get(loop.name)
            if feed and feed.error:
                yield prose.WORST_NOT_SERVED.format(loop=loop.where, reason=prose.SCAN_FAILED.format(error=feed.error))
            elif feed and (scan := feed.scan) and not scan.complete:
                whole, seconds = f"{scan.length:,}" if scan.length else "an unknown number of", feed.seconds
                yield messages.PARTIAL_SCAN.format(
                    name=loop.where, read=scan.samples_read, whole=whole, seconds=seconds
                )
            elif loop.widths_vary and loop.was_cut and not loop.inner:
                yield prose.WORST_NOT_SERVED.format(loop=loop.where, reason=prose.NO_SAMPLES)
        if (main := self._main_loop()) and main.was_cut and main.current and not main.is_range:
            passes = self._order.learned.passes.get(main.name, math.inf) if was_stopped else len(main.passes)
            real_turns = (passes + main.skipped_passes) * (main.current.length or math.inf)
            if missed := self._pace.route.passed_over(main, real_turns):
                yield prose.passed_over(list(dict.fromkeys(missed)))
        yield from self._recorder.heap.warnings(self._heap_growth, budget)
        for where in sorted(self._loaders.read_elsewhere):
            yield prose.WORST_NOT_SERVED.format(loop=where, reason=prose.IN_ANOTHER_THREAD)
        for where, missing in projection.missing_bytes.items():
            if missing > _WORTH_A_WARNING * budget:
                yield prose.PILE_COMPUTED.format(loop=where, pile=format_bytes(missing))
        endless = projection.endless
        if was_stopped and not self._pace.route.piles and (growth := recording.growth_bytes()):
            endless = {"the program": growth}
        for where, growth in endless.items():
            room = max(0, budget - max(projection.phase_bytes.values(), default=0))
            steps = len(recording.steps) + room // max(1, growth)
            yield prose.ENDLESS_PILE.format(growth=format_bytes(growth), loop=where, steps=steps)
        if others := sorted(self.devices_used - {device.spec.name, "cpu"}):
            yield prose.OTHER_DEVICES.format(device=device.spec.name, others=", ".join(others))
        if device.refusal_count():
            yield messages.SLOWER_PLAN
        if reason := self._recorder.not_traced:
            yield messages.NOT_REPLAYED.format(reason=reason)

"""Each trial is a new run of the program, which is told what the earlier ones learned."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from batchfit.core.errors import DoesNotFitError
from batchfit.core.log import logger
from batchfit.core.records import Coverage, Outcome, Trial
from batchfit.core.requests import CallerState, Failure, TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.core.timesheet import TimeBudget
from batchfit.core.units import MIB, format_bytes
from batchfit.devices.kinds import kind_of
from batchfit.programs.command import Command
from batchfit.programs.coverage import coverage_of
from batchfit.programs.launch import Ending, Launch
from batchfit.programs.records import Inputs, Line, Order, Report
from batchfit.programs.warm_start import WarmStart
from batchfit.protection.spec import GuardSpec
from batchfit.recording.learned import Learned
from batchfit.report import programs as prose
from batchfit.report.text import first_line
from batchfit.runners.merge import merge_replies, root_cause
from batchfit.runners.protecting import Protector
from batchfit.runners.watchdog import Timeouts
from batchfit.search.bracket import best_validation
from batchfit.search.estimate import Estimate
from batchfit.trial.failures import classify, classify_death

_SCOUT_SHARE, _PROBE_SHARE, _VALIDATION_SHARE = 0.3, 0.2, 0.45  # of the time; most searches take one of each
# Of the time that is left, at most. A trial may take twice its own, and replays and other trials follow.
_VALIDATION_OF_REST, _OTHER_OF_REST = 0.4, 0.25
_LEAST_SILENCE_SECONDS = 120.0  # a program may prepare or save for minutes, which a scout's silences do not bound
_MOST_SURPRISES = 2  # work that comes at random would be a surprise in every run
_LONGEST_SAMPLE = 4_000_000  # in the units of a budget, such as tokens or an audio clip's values
_FAR_OVER = 2  # times the cap; more than the rounding of tiny tensors can explain
_REPLAYED_FILL = 0.99  # replays miss what does not grow in proportion, so a forecast is held to what phases allow


class Latest(NamedTuple):
    request: TrialRequest
    reply: TrialReply
    reports: list[Report]


class ProgramRunner:
    """Its first trial that fits is the scout. A run that fails, perhaps through being fast-forwarded, is repeated."""

    isolated = True
    latest: Latest  # once the program has run

    def __init__(
        self,
        command: Command,
        settings: Settings,
        device: str | None,
        seconds: float | None,
        caller: CallerState | None = None,
        own_lines: set[Line] | None = None,
    ) -> None:
        """``own_lines``: where the program is only a part of the user's files, the lines of that part."""
        self._caller = caller or CallerState()
        self._own_lines = own_lines
        self.device_name = device or ""
        self.warnings: list[str] = []
        self.repeated: list[tuple[int, Trial]] = []  # runs that said nothing of the size, and how many came before
        self.scouted: list[Report] = []
        self.inputs = Inputs()
        self.host_peak_bytes = 0  # of all its ranks
        self.lasting_scans: dict[str, tuple[bytes, float]] = {}
        self.earlier_ticks: tuple[float, ...] | None = None  # for runs that are compared with each other
        self.warm_start = WarmStart(command)
        self._command = command
        self.settings = settings
        self._budget = TimeBudget.of(seconds)
        self._learned = Learned(device)
        self._timeouts = Timeouts(settings.timeout, _LEAST_SILENCE_SECONDS)
        self._protector = Protector(settings.allow_writes, command.words, command.files)
        self.evaluation_samples: int | None = None
        self._trials: list[Trial] = []
        self._coverage: dict[int, Coverage] = {}  # of each size's last validation
        self._sizes: dict[object, int] = {}  # the first to run these shapes
        self._has_changed = False  # some size has run otherwise than the scout's
        self._surprises = 0
        self._room = ""  # why some is left

    @property
    def learned(self) -> Learned:
        return self._learned

    def close(self) -> None:
        self.warm_start.close()

    def coverage(self, size: int) -> Coverage:
        return self._coverage[size]

    def leave_room(self, budget_bytes: int, room_bytes: int, reason: str) -> None:
        """From the next trial on, for what the real run has and trials lack."""
        if budget_bytes - room_bytes < MIB:
            raise DoesNotFitError(f"Nothing is left of {format_bytes(budget_bytes)} beside the {reason}.", self._trials)
        self.settings = replace(self.settings, memory_limit=budget_bytes - room_bytes)
        self._room = reason

    def run(self, request: TrialRequest) -> TrialReply:
        reply, ending = self.run_once(request)
        if request.is_timing:
            return reply
        first_error = reply.failure.message if reply.failure else ""
        while reply.failure and self._may_be_our_doing(reply.failure) and self._hold_back(ending.reports):
            logger.info(
                "size %d runs again with less left out, since that may have caused: %s",
                request.size,
                first_line(reply.failure.message),
            )
            self.set_aside(reply.trial)
            reply, ending = self.run_once(request)
            has_recurred = bool(reply.failure and reply.failure.message == first_error)
            has_moved = any(report.has_moved_counters for report in ending.reports)
            has_run_dry = first_error.startswith(StopIteration.__name__)  # as a loader that was cut does
            if has_recurred and not (self._trials or has_moved or has_run_dry):
                break
        reports = [report for report in ending.reports if report.has_worked]
        if reply.trial.fits:
            reply = self._learn(request, reply, ending, reports)
        elif reply.trial.outcome is Outcome.OUT_OF_MEMORY:
            for report in reports:
                self._learned.add_from_failure(report.learned)
        self.evaluation_samples = reply.evaluation.samples or self.evaluation_samples
        self._trials.append(reply.trial)
        if self._pile_leaves_no_room(reply.trial):
            piles = self._learned.piles
            loops = " and ".join(dict.fromkeys(name.rpartition(" (")[0] or name for name in piles))
            holders = " and ".join(dict.fromkeys(pile.holder for pile in piles.values() if pile.holder))
            if holders:
                loops += f", in {holders}"
            pile = format_bytes(max(max(trial.piled_bytes.values(), default=0) for trial in self._trials if trial.fits))
            raise DoesNotFitError(
                f"What piles up would take {pile} in the real run, which leaves room for no batch size. Tensors are "
                f"kept from every batch of {loops}. Move them off the device, with .detach().cpu() or .item(), or a "
                "metric's compute_on_cpu=True.",
                self._trials,
            )
        return reply

    def _pile_leaves_no_room(self, latest: Trial) -> bool:
        """Spares a search through every smaller size, all of which would pile up as much."""
        begun = [trial for trial in self._trials if trial.validation and trial.steps > 1]  # else nothing had piled up
        misses = sum(trial.outcome is Outcome.OUT_OF_MEMORY for trial in begun)
        estimate = Estimate.of(self._trials)
        if not (self._learned.piles and estimate and latest.cap_bytes) or best_validation(self._trials):
            return False
        # Tiny tensors take less in fewer, larger batches. A pile that does not is beyond doubt, if it is far too large.
        peaks = [trial.tensor_peak_bytes or 0 for trial in self._trials if trial.fits]
        is_certain = peaks[-1] > max(0.9 * peaks[0], _FAR_OVER * latest.cap_bytes)
        return (is_certain or (misses >= 2 and not latest.fits)) and estimate.bytes_at(1) > latest.cap_bytes

    def set_aside(self, trial: Trial) -> None:
        if self._trials and self._trials[-1].pid == trial.pid:
            self._trials.pop()
        self.repeated.append((len(self._trials), trial))

    def run_once(self, request: TrialRequest) -> tuple[TrialReply, Ending]:
        """Nothing is learned from it."""
        scouts = not self.scouted
        share = _VALIDATION_SHARE if request.validation else _SCOUT_SHARE if scouts else _PROBE_SHARE
        of_rest = _VALIDATION_OF_REST if request.validation else _OTHER_OF_REST
        seconds = min(share * self._budget.seconds, of_rest * self._budget.seconds_left)
        may_extend = not self._budget.is_given
        order = Order(replace(request, scouts=scouts), self.settings, seconds, may_extend, self._learned, self._caller)
        order = replace(order, earlier_ticks=self.earlier_ticks)
        with contextlib.closing(self._protector) as protector:
            ending = self._launch(order, protector.open())
            reply = protector.reviewed(self._reply(request, ending), ending.output)
            for report in ending.reports[:1]:
                self.warnings += protector.slow_cache_warnings(*report.prepared)
        if protector.try_other_level(reply.failure):
            return self.run_once(request)
        if reply.failure and reply.failure.is_fatal and ending.has_merged_files:
            logger.info("size %d runs again with every saved file kept, since it may need their values", request.size)
            self._learned.keeps_every_file = True
            return self.run_once(request)
        if self.device_name and not self.device_name.startswith("cuda"):
            self.warm_start.close()
        self.latest = Latest(request, reply, ending.reports)
        return reply, ending

    def _launch(self, order: Order, guard: GuardSpec) -> Ending:
        ending = Launch(self._command, order, guard, self._timeouts, self.warm_start).run()
        self.inputs |= ending.inputs
        self.host_peak_bytes = max(self.host_peak_bytes, sum(report.host_peak_bytes for report in ending.reports))
        for report in ending.reports:
            self.lasting_scans |= report.lasting_scans
        return ending

    def _reply(self, request: TrialRequest, ending: Ending) -> TrialReply:
        reports = [report for report in ending.reports if report.has_worked or report.reply.failure]
        self.device_name = next((report.device for report in reports if report.device), self.device_name)
        reply = (
            merge_replies([report.reply for report in reports])
            if reports
            else TrialReply(request.blank_trial(ending.pid))
        )
        failure = ending.failure or reply.failure
        if failure is None or failure.symptom:
            failure = self._failure_seen_from_outside(ending, bool(reports), failure is not None) or failure
        trial = replace(reply.trial, seconds=ending.seconds, baseline_restored=ending.left_nothing_running)
        if failure is None and not reports and self.scouted:
            # Smaller sizes ran, so this one leaves no batch to run.
            return TrialReply(replace(trial, outcome=Outcome.ERROR, available_size=request.size // 2))
        if failure is None and not reports:
            lacking = (
                "running a model or a backward pass in its main thread" if ending.imported_torch else "importing torch"
            )
            message = f"{prose.ENDED_WITHOUT} {lacking}, so there is nothing to size."
            failure = Failure(Outcome.ERROR, prose.with_output(message, ending.output), bad_input=True)
        reply = replace(reply, trial=trial)
        return reply.failed_by(failure) if failure else reply

    def _failure_seen_from_outside(self, ending: Ending, has_reports: bool, has_exited_badly: bool) -> Failure | None:
        if not ending.exit_code and has_reports and not has_exited_badly:
            return None
        if error := root_cause(ending.errors[:1]):
            return error
        if not (code := ending.exit_code or int(has_exited_badly)):
            return None
        tail = ending.output[-4000:]
        if code < 0:
            return classify_death(code, ending.output, self.device_name)
        # The program, or its launcher, caught the error and printed it.
        printed = classify(RuntimeError(tail), self.device_name)
        is_killed = printed.is_fatal and (code == 128 + 9 or "SIGKILL" in tail)
        printed = classify_death(-9, tail, self.device_name) if is_killed else printed
        return replace(printed, message=prose.exit_status(code, tail), traceback=tail)

    @staticmethod
    def _may_be_our_doing(failure: Failure) -> bool:
        return not failure.bad_input and (failure.outcome in (Outcome.ERROR, Outcome.TOO_SMALL))

    def _hold_back(self, reports: list[Report]) -> bool:
        """After an error, stops altering the loops that may have caused it. False if none is left to suspect."""
        learned = self._learned
        if lightened := {report.lightened_last for report in reports if report.lightened_last}:
            learned.never_lightened |= lightened
            return True
        suspects = {report.altered[-1] for report in reports if report.altered} - learned.never_cut
        learned.never_cut |= suspects
        learned.never_lightened |= suspects
        return bool(suspects)

    def _learn(self, request: TrialRequest, reply: TrialReply, ending: Ending, reports: list[Report]) -> TrialReply:
        self._timeouts.learn(request.size, ending.longest_silence)
        is_as_scout = self._is_as_scout(reply.trial, reports)
        may_be_low_budget = (
            any(report.facts.size_may_be_budget for report in reports) and request.size < _LONGEST_SAMPLE
        )
        if is_as_scout and (request.validation or not may_be_low_budget):
            failure = Failure(
                Outcome.ERROR, prose.changes_nothing(self._first_fit.batch_size, request.size), bad_input=True
            )
            return replace(reply, trial=replace(reply.trial, outcome=Outcome.ERROR), failure=failure)
        self._has_changed |= bool(self.scouted) and not is_as_scout and request.size != self._first_fit.batch_size
        shapes = (reports[0].shapes, None if kind_of(self.device_name).peak_noise else reply.trial.tensor_peak_bytes)
        if (
            self._has_changed
            and shapes[0]
            and 1.5 * (smaller := self._sizes.setdefault(shapes, request.size)) < request.size
        ):
            # The data, which no loader has told the length of, had filled that size already.
            return TrialReply(replace(reply.trial, outcome=Outcome.ERROR, available_size=smaller))
        self.scouted = self.scouted or reports
        for report in ending.reports:
            self._learned.add(report.learned)
        trial = reply.trial
        if trial.forecast_size and trial.cap_bytes and (estimate := Estimate.of([*self._trials, trial])):
            by_phases = max(trial.batch_size, estimate.size_for(_REPLAYED_FILL * trial.cap_bytes))
            trial = replace(trial, forecast_size=int(min(trial.forecast_size, by_phases)))
        if request.validation and any(report.unproved for report in reports) and self._surprises < _MOST_SURPRISES:
            # The next run knows where it happens, and brings full batches there.
            places = ", ".join(sorted({where for report in reports for where in report.unproved}))
            logger.info("the fit at %d is not accepted, since %s ran only with small batches", request.size, places)
            self._surprises += 1
            return replace(reply, trial=replace(trial, validation=False), unseen=())
        if not request.validation:
            return replace(reply, trial=trial)
        self._coverage[request.size] = coverage = coverage_of(ending.reports, reports, self._own_lines)
        stopped_at = next((report.stopped_at for report in reports if report.stopped_at), "")
        reply = replace(reply, assumptions=(*reply.assumptions, *filter(None, [self._room])))
        return replace(reply, trial=trial, unseen=(*prose.gaps(coverage, stopped_at), *reply.unseen))

    @property
    def _first_fit(self) -> Trial:
        return next(trial for trial in self._trials if trial.fits)

    def _is_as_scout(self, trial: Trial, reports: list[Report]) -> bool:
        """Whether no other size has yet changed the shapes or the memory."""
        if not self.scouted or self._has_changed or self._first_fit.batch_size == trial.batch_size:
            return False
        peaks = self._first_fit.tensor_peak_bytes or 0, trial.tensor_peak_bytes or 0
        tolerance = kind_of(self.device_name).peak_noise or 0.0001
        return reports[0].shapes == self.scouted[0].shapes and abs(peaks[0] - peaks[1]) <= tolerance * peaks[0]

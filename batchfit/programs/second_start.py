"""Size a program for its second start too, where that reads what the first has written.

A trial runs the program from the user's files, as ever. If it saved where it had looked before its first step, what it
had written by then is packed, and it is started again from that, in a new scratch copy. That start has a runner of its
own, since it meets other things at other steps. The trial's record is the worse of the two.
"""

import contextlib
import re
import tempfile
from dataclasses import replace
from typing import IO, Any

from batchfit.core.log import logger
from batchfit.core.records import Outcome, Phase, Trial
from batchfit.core.requests import Failure, TrialReply, TrialRequest
from batchfit.core.settings import Settings
from batchfit.programs.checkpoints import Looks, has_read_any, mid_run_archive, series_of
from batchfit.programs.command import Command
from batchfit.programs.journal import Journal
from batchfit.programs.launch import Ending
from batchfit.programs.mailbox import Mailbox
from batchfit.programs.records import Order, Report
from batchfit.programs.runner import ProgramRunner
from batchfit.protection import carrying
from batchfit.protection.scratch import view_of
from batchfit.protection.spec import GuardSpec
from batchfit.report import programs as prose
from batchfit.runners.merge import merge_replies

_IN_THE_WAY = re.compile(r"FileExistsError|already exists|not empty")
_CURED_BY_A_SMALLER_SIZE = (Outcome.OUT_OF_MEMORY, Outcome.HOST_OUT_OF_MEMORY, Outcome.KERNEL_LIMIT)


class RestartingRunner(ProgramRunner):
    """Runs the first start itself. A second can be from a checkpoint of mid-run, or from what only the end saves."""

    def __init__(self, command: Command, settings: Settings, device: str | None, seconds: float | None) -> None:
        super().__init__(command, settings, device, seconds)
        self.from_mid_run = SecondStart(command, settings, device, seconds)
        self.from_end = SecondStart(command, settings, device, seconds)
        self.from_mid_run.warm_start = self.from_end.warm_start = self.warm_start
        self._mid_run_series: frozenset[str] = frozenset()
        self._scouting: TrialRequest | None = None
        self._latest: list[Report] = []
        self._packing_error = ""

    def close(self) -> None:
        self.from_mid_run.close_archives()
        self.from_end.close_archives()
        super().close()

    def run(self, request: TrialRequest) -> TrialReply:
        reply = super().run(request)
        if request.is_timing or not reply.trial.fits:
            return reply
        self._scouting = self._scouting or request
        first = reply.trial
        for start in (self.from_mid_run, self.from_end):
            if reply.trial.fits and start.is_due(request):
                start.follow(self, self._latest)
                second = start.size(request, self._scouting, first)
                self.inputs |= start.inputs
                self.host_peak_bytes = max(self.host_peak_bytes, start.host_peak_bytes)
                reply = _worse_of(reply, second) if second else reply
        obstacles = [self._packing_error, self.from_mid_run.obstacle, self.from_end.obstacle]
        if request.validation and (obstacle := next(filter(None, obstacles), "")):
            reply = replace(reply, unseen=(*reply.unseen, prose.second_start_not_sized(obstacle)))
        return reply

    def _launch(self, order: Order, guard: GuardSpec) -> Ending:
        if order.request.is_timing:
            return super()._launch(order, guard)
        ending = super()._launch(replace(order, packs_checkpoint=True), guard)
        self._latest = ending.reports
        if ending.reports and all(report.reply.trial.fits for report in ending.reports):
            try:
                self._packing_error = self._keep_files(guard)
            except OSError as error:
                self._packing_error = prose.checkpoint_not_copied(str(error))
        return _with_lines_of([*self.from_mid_run.reports, *self.from_end.reports], ending)

    def _keep_files(self, guard: GuardSpec) -> str:
        """Before the scratch copy goes. An archive is only held open, so that none is left if this process dies."""
        mailbox = Mailbox(guard.folder)
        if packed := mailbox.read("packed"):
            self._mid_run_series = self._mid_run_series.union(*packed.values())
            self.from_mid_run.take(open(mid_run_archive(guard), "rb"))  # noqa: SIM115
        elif errors := mailbox.read("unpacked"):
            return prose.checkpoint_not_copied(next(iter(errors.values())))
        if not self.from_end.is_dropped:
            entries = [entry for entry in carrying.entries_of(view_of(guard)) if not carrying.was_only_opened(entry)]
            if Looks(Journal(guard.folder)).series_among(entries) - self._mid_run_series:
                archive = tempfile.TemporaryFile()  # noqa: SIM115
                carrying.pack(entries, archive)
                self.from_end.take(archive, self._mid_run_series)
        return ""


class SecondStart(ProgramRunner):
    """Dropped if its scout reads nothing of the first start's, finds no work left, or fails."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_dropped = False
        self.obstacle = ""  # why it was not sized
        self.reports: list[Report] = []  # of all its runs
        self._archive: IO[bytes] | None = None  # a trial that reaches no checkpoint is started from an earlier one's
        self._scouted_archive: IO[bytes] | None = None
        self._telling_files: dict[str, float] = {}
        self._first_reports: list[Report] = []
        self._has_read = False
        self._has_worked = False
        self._is_heavier = False

    def take(self, archive: IO[bytes], sized_series: frozenset[str] = frozenset()) -> None:
        """To read only files of ``sized_series`` is what another second start does."""
        if self.is_dropped:
            archive.close()
            return
        self._use(archive)
        files = carrying.files_in(archive)
        self._telling_files = {path: time for path, time in files.items() if series_of(path) not in sized_series}

    def close_archives(self) -> None:
        self._use(None)
        if self._scouted_archive:
            self._scouted_archive.close()

    def is_due(self, request: TrialRequest) -> bool:
        """A probe only measures, and the first start's figures do for that unless this one has taken more."""
        if self.is_dropped or self._archive is None:
            return False
        return request.validation or self._is_heavier or not self.scouted

    def follow(self, first: ProgramRunner, reports: list[Report]) -> None:
        self._first_reports = reports
        mine = self.learned
        theirs = first.learned
        self.settings = first.settings
        mine.never_cut |= theirs.never_cut
        mine.never_lightened |= theirs.never_lightened
        mine.alike_batches |= theirs.alike_batches
        mine.too_many_batches |= theirs.too_many_batches
        # Where one loop has had several datasets, their scans are numbered, and may now come in another order.
        if all(key.endswith(") 0") for key in theirs.scans):
            mine.scans = theirs.scans | mine.scans

    def size(self, request: TrialRequest, scouting: TrialRequest, first: Trial) -> TrialReply | None:
        """None if it says nothing of the size."""
        if not self.scouted:
            scouted = self._scout(scouting)
            if scouted is None or request is scouting:
                self._is_heavier = scouted is not None and _takes_more(scouted.trial, first)
                return scouted
        logger.info("size %d: the program is started again, from what it has saved", request.size)
        reply = self.run(request)
        if not (self._has_worked or reply.failure or self._archive is self._scouted_archive):
            logger.info("size %d: that left no work, so it is started from the scout's checkpoint", request.size)
            self._use(self._scouted_archive)
            reply = self.run(request)
        failure = reply.failure
        self.obstacle = ""
        if failure and (failure.outcome in _CURED_BY_A_SMALLER_SIZE or failure.ambiguous):
            self._is_heavier = True
            return reply.failed_by(replace(failure, message=prose.in_second_start(failure.message)))
        if failure:
            self.obstacle = prose.second_start_failed(failure.message)
        if not reply.trial.fits:
            return None
        self._is_heavier |= _takes_more(reply.trial, first)
        return reply

    def _use(self, archive: IO[bytes] | None) -> None:
        if self._archive and self._archive is not self._scouted_archive:
            self._archive.close()
        self._archive = archive

    def _scout(self, request: TrialRequest) -> TrialReply | None:
        logger.info("the program saved where it had looked at its start, so it is started again from that")
        reply = self.run(request)
        if self._has_read and reply.trial.fits:
            self._scouted_archive = self._archive
            return reply
        if not self._has_read:
            logger.info("the second start read nothing that the first wrote, so it is not sized")
        elif reply.failure and not self._has_worked and _IN_THE_WAY.search(reply.failure.message):
            logger.info("the second start refused the first one's files, so the program does not resume")
        elif reply.failure and (self._has_worked or not _found_nothing_to_do(reply.failure)):
            self.obstacle = prose.second_start_failed(reply.failure.message)
        else:
            logger.info("the second start had no work left, so it is not sized")
        self.is_dropped = True
        self.close_archives()
        return None

    def _launch(self, order: Order, guard: GuardSpec) -> Ending:
        assert self._archive is not None
        with contextlib.suppress(OSError):  # the scratch is full; unpacking the part then fails, and that is reported
            carrying.send(self._archive, guard)
        ending = super()._launch(order if self.scouted else replace(order, must_read=self._telling_files), guard)
        if not self.scouted:
            has_said_so = bool(Mailbox(guard.folder).senders("resumed"))
            is_unknown = carrying.is_still_packed(guard)
            self._has_read = has_said_so or is_unknown or has_read_any(view_of(guard), self._telling_files)
        self._has_worked = any(report.has_worked for report in ending.reports)
        if self._has_read:
            self.reports = self.reports + ending.reports
        return _with_lines_of(self._first_reports, ending)


def _found_nothing_to_do(failure: Failure) -> bool:
    return failure.bad_input and failure.message.startswith(prose.ENDED_WITHOUT)


def _takes_more(second: Trial, first: Trial) -> bool:
    if (second.tensor_peak_bytes or 0) > (first.tensor_peak_bytes or 0):
        return True
    return second.phase_bytes.get(Phase.RESIDENT, 0) > first.phase_bytes.get(Phase.RESIDENT, 0)


def _with_lines_of(others: list[Report], ending: Ending) -> Ending:
    """A line that only the other start runs is not unreached."""
    lines = frozenset(line for report in others for line in report.lines)
    model_lines = frozenset(line for report in others for line in report.model_lines)
    reports = [
        replace(report, lines=report.lines | lines, model_lines=report.model_lines | model_lines)
        for report in ending.reports
    ]
    return replace(ending, reports=reports)


def _worse_of(first: TrialReply, second: TrialReply) -> TrialReply:
    seconds = first.trial.seconds + second.trial.seconds
    if second.failure:
        return replace(second, trial=replace(second.trial, seconds=seconds))
    merged = merge_replies([first, second])
    fuller = max(first.trial, second.trial, key=lambda trial: trial.peak_bytes or 0)
    trial = replace(
        merged.trial,
        seconds=seconds,
        steps=first.trial.steps,
        samples=first.trial.samples,
        validation=first.trial.validation and second.trial.validation,
        peak_bytes=fuller.peak_bytes,
        rank_peak_bytes=fuller.rank_peak_bytes,
    )
    only_second = [prose.in_second_start(gap) for gap in second.unseen if gap not in first.unseen]
    return replace(merged, trial=trial, unseen=(*first.unseen, *only_second))

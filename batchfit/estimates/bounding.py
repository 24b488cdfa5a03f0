"""Run a trial once for each answer that the code's reads of values could get, and keep the heaviest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure, TrialReply, TrialRequest
from batchfit.estimates.tracing.reads import Site
from batchfit.estimates.tracing.tracer import Tracer
from batchfit.report import estimates as prose
from batchfit.report.estimates import Read

_EXPLORED = (Read.BRANCH, Read.DATA_BRANCH, Read.COUNT, Read.NUMBER)
_MAY_CURE_ERRORS = (Read.BRANCH, Read.DATA_MASK, Read.COUNT)


@dataclass(frozen=True)
class TracedReply(TrialReply):
    operator_count: int = 0


@dataclass(frozen=True)
class _Run:
    flipped: frozenset[Site]
    reply: TrialReply
    seen: list[Site]
    refusal: str
    allocated_bytes: int

    @property
    def is_broken(self) -> bool:
        return bool(self.refusal or (self.reply.failure and self.reply.failure.is_fatal))

    @property
    def weight(self) -> tuple[bool, int, int]:
        return not self.reply.trial.fits, self.reply.trial.tensor_peak_bytes or 0, self.allocated_bytes


class Bounding:
    def __init__(self, tracer: Tracer, execute: Callable[[TrialRequest], TrialReply]) -> None:
        self._tracer = tracer
        self._execute = execute
        self._flipped: frozenset[Site] = frozenset()
        # Their other answer raises an error, as a check does, or changes nothing. Later trials need not try it.
        self._settled: set[Site] = set()

    def run(self, request: TrialRequest) -> TrialReply:
        heaviest = self._running(request)
        seen = dict.fromkeys(heaviest.seen)
        tried = set(self._settled)
        while heaviest.reply.trial.fits and not heaviest.is_broken:
            if not (site := next((one for one in seen if one.read in _EXPLORED and one not in tried), None)):
                break
            tried.add(site)
            other = self._attempt(request, heaviest.flipped ^ {site})
            is_same = not other.is_broken and other.allocated_bytes == heaviest.allocated_bytes
            if site.read is Read.NUMBER and not is_same:
                heaviest = replace(
                    heaviest, refusal=prose.NO_BOUND.format(place=site.place, reason=prose.NUMBER_MATTERS)
                )
            elif other.refusal and site.read is Read.BRANCH:
                heaviest = other
            elif other.is_broken or is_same:
                self._settled.add(site)
            else:
                heaviest = max(heaviest, other, key=lambda run: run.weight)
            seen |= dict.fromkeys(() if other.is_broken else other.seen)
        return self._explained(heaviest, list(seen))

    def _running(self, request: TrialRequest) -> _Run:
        """The first answers; where the code then fails, the second answer of the latest read that has one."""
        first = run = self._attempt(request, self._flipped)
        while run.is_broken and not run.refusal:
            curing = (site for site in reversed(run.seen) if site.read in _MAY_CURE_ERRORS and site not in run.flipped)
            if not (site := next(curing, None)):
                return first
            run = self._attempt(request, run.flipped | {site})
        self._flipped = run.flipped
        return run

    def _attempt(self, request: TrialRequest, flipped: frozenset[Site]) -> _Run:
        reads = self._tracer.reads
        memory = self._tracer.memory
        reads.begin(flipped)
        before = memory.allocated_ever_bytes
        self._tracer.operator_count = 0
        reply = TracedReply(**vars(self._execute(request)), operator_count=self._tracer.operator_count)
        return _Run(flipped, reply, list(reads.seen), reads.refusal, memory.allocated_ever_bytes - before)

    def _explained(self, run: _Run, seen: list[Site]) -> TrialReply:
        reply = run.reply
        failure = run.reply.failure
        # A mask that had to keep the batch's own values is no longer bounded.
        sites = [Site(Read.DATA, s.place) if s.read is Read.DATA_MASK and s in run.flipped else s for s in seen]
        notes = prose.describe_reads(sites)
        if run.refusal:
            failure = Failure(
                Outcome.ERROR,
                run.refusal,
                remedy="An estimate has shapes and no values. Give that line a fixed size, or run find_batch_size on "
                "the GPU.",
            )
            reply = replace(reply, trial=replace(reply.trial, outcome=Outcome.ERROR, message=run.refusal))
        elif failure and failure.is_fatal and not failure.bad_input:
            failure = replace(failure, remedy="\n".join(filter(None, [failure.remedy, prose.MAY_BE_THE_TRACE, *notes])))
        warnings = (*reply.warnings, *notes, *self._tracer.warnings)
        assumptions = self._tracer.assumptions
        return replace(reply, failure=failure, warnings=warnings, assumptions=(*reply.assumptions, *assumptions))

"""``objective="throughput"``: time sizes up to the largest, and validate the one that is chosen."""

from dataclasses import replace

from batchfit.core.errors import WorkloadError
from batchfit.core.records import Limit
from batchfit.core.requests import DataFacts, Runner, Timed, TrialReply, TrialRequest
from batchfit.finder.crowding import started
from batchfit.finder.loop import run_trials
from batchfit.report import throughput as prose
from batchfit.report.progress import Progress
from batchfit.report.result import Result
from batchfit.report.text import first_line
from batchfit.search.bracket import narrowed
from batchfit.search.fastest import chosen_from, curve_of, next_to_time, timing_of
from batchfit.search.space import Attempt, Space

_STEPS = 10  # a trainer is allowed a thousand times as many


def by_objective(
    largest: Result, runner: Runner, facts: DataFacts, space: Space, replies: list[TrialReply], progress: Progress
) -> Result:
    """``largest`` is what ``replies`` add up to. A resumed run keeps its size, whatever is fastest today."""
    if space.settings.objective == "largest" or largest.batch_size == space.stored_size:
        return largest
    space = narrowed(space.up_to(largest.batch_size, Limit.THROUGHPUT), largest.trials)
    if facts.keeps_last_batch and any(reply.needs_two_samples for reply in replies):
        space = replace(space, lone_sample_length=facts.length)
    timed_space = space.below(max(space.floor, facts.length), Limit.DATASET) if facts.length else space
    runs, reasons = _time_sizes(largest.batch_size, runner, timed_space, progress)
    if not (curve := curve_of(runs)):
        raise WorkloadError(prose.nothing_timed(largest.batch_size, reasons), largest.trials)
    result, size = largest, chosen_from(curve).batch_size
    if size < largest.batch_size:
        result = _validated(size, largest, runner, facts, space, replies, progress)
    notes = [*prose.not_timed(reasons), *prose.about_curve(curve, result.batch_size)]
    return replace(result, throughput=curve, warnings=[*result.warnings, *notes])


def _time_sizes(
    largest: int, runner: Runner, space: Space, progress: Progress
) -> tuple[dict[int, list[Timed]], dict[int, str]]:
    """Also why the sizes without runs have none."""
    runs: dict[int, list[Timed]] = {}
    reasons = {}
    while size := next_to_time(runs, largest, space):
        with progress.doing(f"timing size {size}"):
            reply = _timing(size, runner, space, progress)
        if reply.trial.fits and reply.timed:
            runs.setdefault(size, []).append(reply.timed)
            progress.say(prose.describe_run(timing_of(size, [reply.timed])))
        else:
            runs[size], reasons[size] = [], first_line(reply.trial.message) or prose.TOO_FEW_STEPS
            progress.say(f"timing at {size}: {reasons[size]}", "dim")
    return runs, reasons


def _timing(size: int, runner: Runner, space: Space, progress: Progress) -> TrialReply:
    accumulation_steps = space.accumulation_for(Attempt.validating(size))
    request = TrialRequest(size, accumulation_steps, _STEPS, margin=0.0, validation=False, is_timing=True)
    return started(lambda: runner.run(request), runner.device_name, progress, runner.warnings)


def _validated(
    size: int,
    largest: Result,
    runner: Runner,
    facts: DataFacts,
    space: Space,
    replies: list[TrialReply],
    progress: Progress,
) -> Result:
    # What larger sizes showed of the model still holds, but neither their validations nor their failures bear on this.
    known = [replace(reply, trial=replace(reply.trial, validation=False)) for reply in replies if reply.trial.fits]
    history = list(known)
    try:
        result = run_trials(
            runner, facts, space.below(size, Limit.THROUGHPUT), history, progress, Attempt.validating(size)
        )
    finally:
        added = [reply for reply in history if all(reply is not other for other in known)]
        replies += added
    of_error = largest.warnings if largest.limited_by is Limit.ERROR else []
    return replace(
        result,
        trials=[*largest.trials, *(reply.trial for reply in added)],
        warnings=list(dict.fromkeys([*of_error, *result.warnings])),
    )

"""The search loop: propose a size, run it, repeat; then say what the trials add up to."""

from __future__ import annotations

import contextlib
import errno
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from batchfit.core import interrupts
from batchfit.core.errors import InputError, ModelLeftOnHostError
from batchfit.core.records import Limit, MemoryUse, Protection
from batchfit.core.requests import DataFacts, Failure, Runner, SetupError, TrialReply, TrialRequest
from batchfit.finder.crowding import run_uncrowded
from batchfit.protection.obstacles import out_of_space
from batchfit.protection.patching import active_view
from batchfit.report import messages
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.progress import Progress, is_first_rank
from batchfit.report.result import Result
from batchfit.report.text import describe_interruption, describe_plan
from batchfit.report.warnings import lean_loop_gain, search_warnings
from batchfit.search import limited_by, next_attempt
from batchfit.search.bracket import best_validation, narrowed
from batchfit.search.heap_room import with_room_for_heap
from batchfit.search.space import Attempt, Space


class _Answer(Protocol):
    @property
    def warnings(self) -> list[str]: ...


Answer = TypeVar("Answer", bound=_Answer)


def _plan_line(result: Any) -> str:
    return f"{describe_plan(result.plan)}, limited by {result.limited_by}"


def reporting(
    find: Callable[[contextlib.ExitStack, list[TrialReply], Progress], Answer],
    shows_progress: bool,
    last_line: Callable[[Answer], str] = _plan_line,
) -> Answer:
    """Runs a search so that its result, its error or an interrupt is reported, and all is put back."""
    progress = Progress(shows_progress and is_first_rank())
    replies: list[TrialReply] = []
    result = None
    try:
        with interrupts.held(), contextlib.ExitStack() as exits:
            result = find(exits, replies, progress)
            progress.say(last_line(result), "bold")
            for warning in result.warnings:
                progress.say(f"warning: {warning}", "yellow")
    except SetupError as error:
        raise error_for(error.failure, []) from error.__cause__
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(out_of_space(tempfile.gettempdir()), [reply.trial for reply in replies]) from None
    except ModelLeftOnHostError as error:
        error.result, error.trials = result, [reply.trial for reply in replies]
        raise
    except KeyboardInterrupt:
        Progress(is_first_rank()).say(str(result or describe_interruption([reply.trial for reply in replies])))
        raise
    return result


def run_trials(
    runner: Runner,
    facts: DataFacts,
    space: Space,
    replies: list[TrialReply],
    progress: Progress,
    first: Attempt | None = None,
) -> Result:
    """Goes on from the replies that there are."""
    space = widest = _within_data(space, facts)
    fatal = None
    while not fatal and (attempt := first or next_attempt([reply.trial for reply in replies], space)):
        first = None
        try:
            with progress.doing(f"{'validating' if attempt.validation else 'trying'} size {attempt.size}"):
                reply = run_uncrowded(
                    runner, request_for(attempt, space), replies, attempt.size <= space.floor, progress
                )
        except SetupError as error:
            if not best_validation([reply.trial for reply in replies]):
                raise
            return conclude(replies, space, runner, facts, error.failure)
        progress.trial_done(reply.trial)
        fatal = reply.failure if reply.failure and reply.failure.is_fatal else None
        if reply.host_size_limit is not None and not best_validation([reply.trial for reply in replies]):
            space = replace(space, ceiling=widest.ceiling, ceiling_reason=widest.ceiling_reason)  # the latest counts
            space = space.below(max(space.floor, reply.host_size_limit), Limit.HOST_MEMORY)
        if reply.needs_two_samples and facts.keeps_last_batch:
            space = replace(space, lone_sample_length=facts.length)
        space = with_room_for_heap(space, replies)
    return conclude(replies, space, runner, facts, fatal)


def _within_data(space: Space, facts: DataFacts) -> Space:
    if facts.length is None:
        return space
    if facts.length < space.floor:
        raise InputError(
            f"data has {facts.length} sample(s), fewer than min_size and multiple_of allow ({space.floor})."
        )
    return space.below(facts.length, Limit.DATASET)


def request_for(attempt: Attempt, space: Space) -> TrialRequest:
    settings = space.settings
    return TrialRequest(
        size=attempt.size,
        accumulation_steps=space.accumulation_for(attempt),
        steps=max(settings.steps, settings.validation_steps or 0) if attempt.validation else settings.steps,
        margin=settings.margin if attempt.with_margin else 0.0,
        validation=attempt.validation,
        forecast_up_to=attempt.forecast_up_to,
        plan_within=space.plans_for_target(),
    )


def conclude(
    replies: list[TrialReply], space: Space, runner: Runner, facts: DataFacts, fatal: Failure | None
) -> Result:
    trials = [reply.trial for reply in replies]
    validated = best_validation(trials)
    if validated is None:
        raise error_for(fatal, trials) if fatal else nothing_fits(replies, runner.device_name, space.settings.margin)
    final = next(reply for reply in replies if reply.trial is validated)
    plan = narrowed(space, trials).plan(validated.batch_size)
    assert plan is not None
    limit = Limit.ERROR if fatal else limited_by(trials, space)
    own_warnings = search_warnings(replies, final, plan, limit, space, runner.isolated, fatal)
    heaviest = [messages.WORST_BATCH.format(sample=facts.heaviest_sample)] if facts.heaviest_sample else []
    heaviest += [messages.TRUE_ORDER.format(name=facts.ordered_data)] * bool(facts.ordered_data)
    # Under a command or a sweep, the factory was guarded too.
    by_factory = view.held_back() if (view := active_view()) else []
    return Result(
        batch_size=validated.batch_size,
        max_batch_size=max(trial.batch_size for trial in trials if trial.fits),
        limited_by=limit,
        validated=runner.isolated and not final.left_work_unseen,
        plan=plan,
        trials=trials,
        warnings=list(dict.fromkeys([*runner.warnings, *facts.warnings, *final.warnings, *own_warnings])),
        assumptions=[*final.assumptions, *heaviest, *lean_loop_gain(trials, final, limit)],
        device=runner.device_name,
        peak_bytes=validated.peak_bytes,
        budget_bytes=validated.budget_bytes,
        memory=final.memory or MemoryUse(),
        held_back_writes=sorted({*by_factory, *(path for reply in replies for path in reply.held_back_writes)}),
        protection=Protection.weakest(reply.protection for reply in replies),
    )

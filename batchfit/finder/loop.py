"""The search loop: propose a size, run it, repeat; then say what the trials add up to."""

from dataclasses import replace

from batchfit.core.errors import InputError
from batchfit.core.log import logger
from batchfit.core.mixture import Mixture
from batchfit.core.records import Limit, MemoryUse, Protection
from batchfit.core.requests import DataFacts, Failure, SetupError, TrialReply, TrialRequest
from batchfit.finder.crowding import run_uncrowded
from batchfit.finder.state import Search
from batchfit.protection.patching import active_view
from batchfit.report import messages, times
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.result import Result
from batchfit.report.text import LIMITS, first_line
from batchfit.report.warnings import lean_loop_gain, search_warnings
from batchfit.search import limited_by, next_attempt
from batchfit.search.bracket import best_validation, narrowed
from batchfit.search.headroom import stretch_of, with_headroom
from batchfit.search.heap_room import with_room_for_heap
from batchfit.search.multiples import is_refusal, multiple_after
from batchfit.search.space import Attempt, Space


def run_trials(search: Search, first: Attempt | None = None) -> Result:
    """Goes on from the replies that there are."""
    space = roomy = widest = _within_data(search.space, search.facts)
    attempt = first or next_attempt(search.trials, space)
    while attempt:
        try:
            reply = run_attempt(search, attempt, is_last_hope=attempt.size <= space.floor)
        except SetupError as error:
            if not best_validation(search.trials):
                raise
            return conclude(search, space, error.failure)
        if reply.host_size_limit is not None and not best_validation(search.trials):
            space = replace(space, ceiling=widest.ceiling, ceiling_reason=widest.ceiling_reason)  # the latest counts
            space = space.below(max(space.floor, reply.host_size_limit), Limit.HOST_MEMORY)
        if reply.needs_two_samples and search.facts.keeps_last_batch:
            space = replace(space, lone_sample_length=search.facts.length)
        space = with_room_for_heap(space, search.replies)
        if learn_multiple(search, reply):
            space = space.in_multiples_of(search.space.multiple)
            widest = widest.in_multiples_of(search.space.multiple)
        elif reply.failure and reply.failure.is_fatal:
            return conclude(search, space, reply.failure)
        roomy = _leave_headroom(search, space)
        attempt = next_attempt(search.trials, roomy)
        if attempt and best_validation(search.trials) and search.budget.seconds_left < reply.trial.seconds / 2:
            search.runner.warnings.append(times.BUDGET_SPENT)
            return conclude(search, roomy, is_out_of_time=True)
    return conclude(search, roomy)


def run_attempt(search: Search, attempt: Attempt, is_last_hope: bool, mixture: Mixture | None = None) -> TrialReply:
    """Every trial of every search goes through here. ``is_last_hope``: no smaller size is left to try."""
    settings = search.space.settings
    request = TrialRequest(
        size=attempt.size,
        accumulation_steps=search.space.accumulation_for(attempt),
        steps=max(settings.steps, settings.validation_steps or 0) if attempt.validation else settings.steps,
        margin=settings.margin if attempt.with_margin else 0.0,
        validation=attempt.validation,
        forecast_up_to=attempt.forecast_up_to,
        mixture=mixture,
        multiple=search.space.multiple,
        plan_within=search.space.plans_for_target(),
        fixed_counts=search.block_counts_beside(attempt.size),
    )
    activity = f"{'validating' if attempt.validation else 'trying'} size {attempt.size}"
    logger.info("%s: %s", activity, attempt.reason)
    with search.progress.doing_trial(activity, attempt.validation):
        reply = run_uncrowded(search, request, is_last_hope)
    _log_reply(reply)
    search.progress.trial_done(reply.trial)
    return reply


def learn_multiple(search: Search, reply: TrialReply) -> bool:
    """Whether a rule explains why the latest size was refused. Then the search keeps to it, and forgets that trial."""
    if search.refused is None or not is_refusal(reply.trial) or not reply.failure or reply.failure.bad_input:
        return False
    accepted = [trial.batch_size for trial in search.trials if trial.fits]
    multiple = multiple_after([*search.refused, reply.trial], accepted, search.space.multiple)
    if multiple is None or multiple > (search.space.settings.max_size or multiple):
        return False
    logger.info("only multiples of %d are tried from now on, since %d was refused", multiple, reply.trial.batch_size)
    search.space = search.space.in_multiples_of(multiple)
    search.refuse_latest()
    return True


def conclude(search: Search, space: Space, fatal: Failure | None = None, is_out_of_time: bool = False) -> Result:
    """``space`` is the search's, as its trials have narrowed it."""
    runner = search.runner
    facts = search.facts
    replies = search.replies
    trials = search.trials
    validated = best_validation(trials)
    if validated is None:
        raise error_for(fatal, trials) if fatal else nothing_fits(replies, runner.device_name, space.settings.margin)
    final = next(reply for reply in replies if reply.trial is validated)
    plan = narrowed(space, trials).plan(validated.batch_size)
    assert plan is not None
    limit = Limit.ERROR if fatal else Limit.MAX_TRIALS if is_out_of_time else limited_by(trials, space)
    logger.info("size %d is the largest that passed validation; the limit is %s", validated.batch_size, LIMITS[limit])
    own_warnings = search_warnings(replies, final, plan, limit, space, runner.isolated, fatal)
    assumptions = list(final.assumptions)
    if facts.heaviest_sample:
        assumptions.append(messages.WORST_BATCH.format(sample=facts.heaviest_sample))
    if facts.ordered_data:
        assumptions.append(messages.TRUE_ORDER.format(name=facts.ordered_data))
    unseen = list(dict.fromkeys([*facts.unseen, *final.unseen]))
    # Under a command or a sweep, the factory was guarded too.
    by_factory = view.held_back() if (view := active_view()) else []
    return Result(
        batch_size=validated.batch_size,
        max_batch_size=max(trial.batch_size for trial in trials if trial.fits),
        limited_by=limit,
        validated=runner.isolated and not unseen,
        plan=plan,
        trials=trials,
        warnings=list(dict.fromkeys([*unseen, *runner.warnings, *facts.warnings, *final.warnings, *own_warnings])),
        assumptions=[*assumptions, *lean_loop_gain(trials, final, limit)],
        device=runner.device_name,
        peak_bytes=validated.peak_bytes,
        budget_bytes=validated.budget_bytes,
        memory=final.memory or MemoryUse(),
        held_back_writes=sorted({*by_factory, *(path for reply in replies for path in reply.held_back_writes)}),
        protection=Protection.weakest(reply.protection for reply in replies),
        unseen=unseen,
        multiple_of=space.multiple,
    )


def _leave_headroom(search: Search, space: Space) -> Space:
    """A validation that leaves too little room counts as a probe from then on."""
    stretch = stretch_of(search.replies, search.facts)
    roomy = with_headroom(space, search.trials, stretch)
    for index, reply in enumerate(search.replies):
        trial = reply.trial
        if trial.validation and trial.fits and roomy.ceiling < trial.batch_size <= space.ceiling:
            logger.info("size %d leaves no room for batches that take %.2f times as much", trial.batch_size, stretch)
            search.replies[index] = replace(reply, trial=replace(trial, validation=False))
    return roomy


def _within_data(space: Space, facts: DataFacts) -> Space:
    if facts.length is None:
        return space
    if facts.length < space.floor:
        raise InputError(
            f"data has {facts.length} sample(s), fewer than min_size and multiple_of allow ({space.floor})."
        )
    return space.below(facts.length, Limit.DATASET)


def _log_reply(reply: TrialReply) -> None:
    trial = reply.trial
    for decision in reply.decisions:
        logger.info("size %d: %s", trial.batch_size, decision)
    if not trial.fits:
        logger.info("size %d is not accepted: %s", trial.batch_size, first_line(trial.message) or trial.outcome)
    if trial.forecast_size:
        logger.info("size %d: replays of its allocations expect %d to pass", trial.batch_size, trial.forecast_size)

"""The search loop: propose a size, run it, repeat; then say what the trials add up to."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from batchfit.errors import InputError
from batchfit.isolation.runners import open_runner
from batchfit.job import DataFacts, Job, Report, Runner
from batchfit.records import Limit, MemoryUse
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.progress import Progress
from batchfit.report.text import describe_plan
from batchfit.report.warnings import search_warnings
from batchfit.result import Result
from batchfit.search import limited_by, next_attempt
from batchfit.search.bracket import best_validation, narrowed
from batchfit.search.space import Attempt, Space
from batchfit.workloads.base import Workload


def search(workload: Workload, space: Space, device_name: str) -> Result:
    settings = space.settings
    progress = Progress(settings.progress and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0")
    reports: list[Report] = []
    with contextlib.ExitStack() as exits:
        with progress.doing("starting a worker and scanning the data"):
            runner, facts = exits.enter_context(open_runner(workload, settings, device_name))
        space = _within_data(space, facts)
        while attempt := next_attempt([report.trial for report in reports], space):
            with progress.doing(f"{'validating' if attempt.validation else 'trying'} size {attempt.size}"):
                report = runner.run(_job(attempt, space))
            reports.append(report)
            progress.trial_done(report.trial)
            if report.failure and report.failure.is_fatal:
                raise error_for(report.failure, [report.trial for report in reports])
            if report.needs_two_samples and facts.keeps_last_batch:
                space = replace(space, lone_sample_length=facts.length)

    result = _conclude(reports, space, runner, facts)
    progress.say(f"{describe_plan(result.plan)}, limited by {result.limited_by}", "bold")
    for warning in result.warnings:
        progress.say(f"warning: {warning}", "yellow")
    return result


def _within_data(space: Space, facts: DataFacts) -> Space:
    if facts.length is None:
        return space
    if facts.length < space.floor:
        raise InputError(
            f"data has {facts.length} sample(s), fewer than min_size and multiple_of allow ({space.floor})."
        )
    return space.below(facts.length, Limit.DATASET)


def _job(attempt: Attempt, space: Space) -> Job:
    settings = space.settings
    return Job(
        size=attempt.size,
        accumulation_steps=space.accumulation_for(attempt),
        steps=max(settings.steps, settings.validation_steps or 0) if attempt.validation else settings.steps,
        margin=settings.margin if attempt.with_margin else 0.0,
        validation=attempt.validation,
        forecast_up_to=attempt.forecast_up_to,
    )


def _conclude(reports: list[Report], space: Space, runner: Runner, facts: DataFacts) -> Result:
    trials = [report.trial for report in reports]
    validated = best_validation(trials)
    if validated is None:
        raise nothing_fits(reports, runner.device_name, space.settings.margin)
    final = next(report for report in reports if report.trial is validated)
    plan = narrowed(space, trials).plan(validated.batch_size)
    assert plan is not None
    limit = limited_by(trials, space)
    own_warnings = search_warnings(reports, final, plan, limit, space, runner.isolated)
    heaviest = [f"worst batch: built around {facts.heaviest_sample}"] if facts.heaviest_sample else []
    return Result(
        batch_size=validated.batch_size,
        max_batch_size=max(trial.batch_size for trial in trials if trial.fits),
        limited_by=limit,
        validated=runner.isolated,
        plan=plan,
        trials=trials,
        warnings=list(dict.fromkeys([*runner.warnings, *facts.warnings, *final.warnings, *own_warnings])),
        assumptions=[*final.assumptions, *heaviest],
        device=runner.device_name,
        peak_bytes=validated.peak_bytes,
        budget_bytes=validated.budget_bytes,
        memory=final.memory or MemoryUse(),
    )

"""Size a whole program: scout it at a tiny size, and search on from there."""

import contextlib
import re
from dataclasses import replace

from batchfit.core.errors import InputError
from batchfit.core.records import Outcome
from batchfit.core.requests import DataFacts, TrialReply
from batchfit.core.settings import Settings, check_seconds
from batchfit.finder.crowding import run_uncrowded
from batchfit.finder.loop import reporting, request_for, run_trials
from batchfit.finder.throughput import by_objective
from batchfit.programs.command import Command
from batchfit.programs.records import Inputs
from batchfit.programs.runner import ProgramRunner
from batchfit.report import programs as prose
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.progress import Progress
from batchfit.report.result import Result
from batchfit.runners.merge import merge_facts
from batchfit.search import next_attempt
from batchfit.search.space import Attempt, Space

# For a program that divides its size among ranks or views, or whose loss needs several samples.
_SECOND_SCOUT_SIZE = 16


def search_command(
    command: Command, settings: Settings, device: object, time_budget: float | None
) -> tuple[Result, Inputs]:
    if time_budget is not None:
        check_seconds(time_budget, "time_budget")
    runner, first_space = ProgramRunner(command, settings, _device_name(device), time_budget), Space.of(settings)

    def find(_: contextlib.ExitStack, replies: list[TrialReply], progress: Progress) -> Result:
        floor = scout(runner, first_space, replies, progress)
        world_size = max(report.world_size for report in runner.scouted)
        space = Space.of(replace(settings, world_size=world_size, min_size=max(settings.min_size, floor)))
        facts = replace(merge_facts([report.facts for report in runner.scouted]), warnings=())
        result = after_scouting(runner, facts, space, replies, progress)
        result = by_objective(result, runner, facts, space, replies, progress)
        notes = prose.about_command(command.shell_script, result.protection, result.plan, command.takes_accumulation)
        return replace(result, warnings=[*result.warnings, *notes], coverage=runner.coverage(result.batch_size))

    return reporting(find, settings.progress), runner.inputs


def after_scouting(
    runner: ProgramRunner,
    facts: DataFacts,
    space: Space,
    replies: list[TrialReply],
    progress: Progress,
    first: Attempt | None = None,
) -> Result:
    # Here a trial costs a start of the program, so fewer and larger probes are quicker.
    space = replace(space, probe_share=0.25, longest_reach=24 if runner.device_name == "cpu" else 64)
    if replies[-1].needs_two_samples and facts.keeps_last_batch:
        space = replace(space, lone_sample_length=facts.length)
    result = run_trials(runner, facts, space, replies, progress, first)
    trials = list(result.trials)
    for position, trial in reversed(runner.repeated):
        trials.insert(position, trial)
    return replace(result, trials=trials, coverage=runner.coverage(result.batch_size))


def scout(runner: ProgramRunner, space: Space, replies: list[TrialReply], progress: Progress) -> int:
    """Runs the program at a tiny size, until that works. Returns the smallest size to try from then on."""
    attempt: Attempt | None = Attempt(space.clip(space.first))
    floor = 1
    while attempt and not runner.scouted:
        with progress.doing(f"scouting at size {attempt.size}"):
            request = request_for(Attempt(attempt.size, with_margin=True), space)
            reply = run_uncrowded(runner, request, replies, attempt.size <= max(space.floor, floor), progress)
        progress.trial_done(reply.trial)
        if not (failure := reply.failure):
            break
        if failure.outcome in (Outcome.ERROR, Outcome.TIMEOUT):
            larger = space.clip(_SECOND_SCOUT_SIZE)
            if failure.bad_input or failure.outcome is Outcome.TIMEOUT or runner.repeated or larger <= attempt.size:
                raise error_for(failure, [*(trial for _, trial in runner.repeated), reply.trial])
            runner.set_aside(replies.pop().trial)
            attempt, floor = Attempt(larger), larger
        else:
            attempt = next_attempt([one.trial for one in replies], replace(space, floor=max(space.floor, floor)))
    if not runner.scouted:
        raise nothing_fits(replies, runner.device_name, space.settings.margin)
    return floor


def _device_name(device: object) -> str | None:
    if device is None or device == "auto":
        return None
    name = f"cuda:{device}" if isinstance(device, int) else str(device).replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", name):
        raise InputError(f'device must be cpu, cuda, mps, xpu or one such as "cuda:1", not {device!r}.')
    return name

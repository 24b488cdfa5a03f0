"""Size a whole program: scout it at a tiny size, and search on from there."""

import re
from dataclasses import dataclass, replace

from batchfit.core.communicator import communicator_bytes
from batchfit.core.errors import InputError
from batchfit.core.placeholders import EVALUATION_SIZE
from batchfit.core.records import Limit, Outcome
from batchfit.core.requests import Runner
from batchfit.core.settings import Settings, check_seconds
from batchfit.core.timesheet import TimeBudget
from batchfit.devices.kinds import kind_of
from batchfit.finder.loop import learn_multiple, run_attempt, run_trials
from batchfit.finder.reporting import run_search
from batchfit.finder.state import Search
from batchfit.finder.throughput import choose_by_objective
from batchfit.programs.absent_ranks import AbsentRanks
from batchfit.programs.command import Command
from batchfit.programs.lowering import lowered, strictest_correction
from batchfit.programs.records import Inputs
from batchfit.programs.runner import ProgramRunner
from batchfit.programs.scans import RememberedScans
from batchfit.programs.second_start import RestartingRunner
from batchfit.programs.two_sizes import TwoSizes
from batchfit.report import programs as prose
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.result import Result
from batchfit.runners.last_error import release_last_error
from batchfit.runners.merge import merge_facts
from batchfit.search import next_attempt
from batchfit.search.multiples import is_refusal
from batchfit.search.space import Attempt, Space

# For a program that divides its size among ranks or views, or whose loss needs several samples.
_SECOND_SCOUT_SIZE = 16
_MOST_RULES_GUESSED = 2  # from a scout's errors, whose numbers may mean anything
_PROBE_SHARE = 0.25  # here a trial costs a start of the program, so fewer and larger probes are quicker


@dataclass(frozen=True)
class Purpose:
    is_as_it_runs: bool = True  # on this machine, so what its real runs have learned applies
    accumulates: bool = False  # the real run will, though this program may not, and so keeps its gradients


def search_command(
    command: Command, settings: Settings, device: object, time_budget: float | None, purpose: Purpose | None = None
) -> tuple[Result, Inputs]:
    purpose = purpose or Purpose()
    if time_budget is not None:
        check_seconds(time_budget, "time_budget")
    runner = RestartingRunner(command, settings, device_name(device), time_budget)
    runner.warnings += release_last_error()
    scans = RememberedScans(command, settings)
    runner.learned.scans |= scans.recall()
    two_sizes = TwoSizes(runner, settings.max_size) if command.takes(EVALUATION_SIZE) else None

    def find(search: Search) -> Result:
        search.refused = []
        search.budget = search.progress.budget = TimeBudget.of(time_budget)
        search.exits.callback(runner.close)
        floor = scout(search, runner, two_sizes)
        _plan_for_ranks(search, runner, floor, AbsentRanks() in command.attachments)
        if purpose.accumulates and (memory := search.replies[-1].memory):
            _leave_room(search, runner, memory.gradients_bytes, prose.room_for_gradients(memory.gradients_bytes))
        budget_bytes = search.trials[-1].budget_bytes
        if purpose.is_as_it_runs and (correction := strictest_correction(command, budget_bytes)):
            limit = max(search.space.floor, correction.limit_with(budget_bytes))
            search.space = search.space.below(limit, Limit.MEMORY)
        result = choose_by_objective(search, _search_on(search, runner))
        result = _with_evaluation_size(result, two_sizes) if two_sizes else result
        result = _as_programs(result, runner)
        notes = [*prose.about_command(command.shell_script, result.protection, result.plan, command.takes_accumulation)]
        if search.refused and result.multiple_of > settings.multiple_of:
            notes.append(prose.only_multiples(result.multiple_of, search.refused[-1]))
        result = replace(result, warnings=[*result.warnings, *notes], host_peak_bytes=runner.host_peak_bytes)
        return lowered(result, command, settings) if purpose.is_as_it_runs else result

    result = run_search(Search(Space.of(settings)), find)
    scans.keep(runner.lasting_scans, runner.inputs)
    return result, runner.inputs


def scout(search: Search, runner: ProgramRunner, through: Runner | None = None) -> int:
    """Gives the search its runner, and runs a tiny size until that works. Returns the least size to try from then."""
    search.runner = through or runner
    search.set_aside = runner.set_aside
    asked = search.space
    floor = 1
    attempt: Attempt | None = Attempt(asked.clip(asked.first), "a scout goes through the program at a tiny size")
    while attempt and not runner.scouted:
        space = search.space
        scouting = Attempt(attempt.size, attempt.reason, with_margin=True)
        reply = run_attempt(search, scouting, is_last_hope=attempt.size <= max(space.floor, floor))
        if not (failure := reply.failure):
            break
        if failure.outcome not in (Outcome.ERROR, Outcome.TIMEOUT):
            attempt = next_attempt(search.trials, replace(space, floor=max(space.floor, floor)))
            continue
        was_repeated = len(runner.repeated) > len(search.refused or ())
        if floor == 1 and len(search.refused or ()) < _MOST_RULES_GUESSED and learn_multiple(search, reply):
            attempt = Attempt(search.space.floor, "the program may take only multiples of a number that it named")
            continue
        has_had_second = floor > 1
        floor = asked.clip(_SECOND_SCOUT_SIZE)
        is_hopeless = failure.bad_input or failure.outcome is Outcome.TIMEOUT or was_repeated
        if is_hopeless or has_had_second or floor == attempt.size or floor <= asked.first:
            raise error_for(failure, [*(trial for _, trial in runner.repeated), reply.trial])
        search.space = asked
        if search.refused is not None and is_refusal(reply.trial):
            search.refuse_latest()
        else:
            runner.set_aside(search.replies.pop().trial)
        attempt = Attempt(floor, "the program may need more samples than the first scout gave it")
    if not runner.scouted:
        raise nothing_fits(search.replies, runner.device_name, asked.settings.margin)
    return floor


def search_after_scouting(search: Search, runner: ProgramRunner, first: Attempt | None = None) -> Result:
    return _as_programs(_search_on(search, runner, first), runner)


def _search_on(search: Search, runner: ProgramRunner, first: Attempt | None = None) -> Result:
    reach = kind_of(runner.device_name).longest_reach
    is_budget = search.facts.size_may_be_budget
    search.space = replace(search.space, probe_share=_PROBE_SHARE, longest_reach=reach, size_may_be_budget=is_budget)
    if search.replies[-1].needs_two_samples and search.facts.keeps_last_batch:
        search.space = replace(search.space, lone_sample_length=search.facts.length)
    return run_trials(search, first)


def _as_programs(result: Result, runner: ProgramRunner) -> Result:
    """With the runs that said nothing of the size, and what the validation covered."""
    trials = list(result.trials)
    for position, trial in reversed(runner.repeated):
        trials.insert(position, trial)
    return replace(result, trials=trials, coverage=runner.coverage(result.batch_size))


def _with_evaluation_size(result: Result, two_sizes: TwoSizes) -> Result:
    notes = [] if two_sizes.has_evaluated else [prose.NO_EVALUATION]
    size = two_sizes.conclude(result.batch_size)
    return replace(result, eval_batch_size=size, warnings=[*result.warnings, *notes])


def _plan_for_ranks(search: Search, runner: ProgramRunner, floor: int, are_absent: bool) -> None:
    """The program's own ranks, or more. Then the later trials leave room for what those that are not here bring."""
    settings = search.space.settings
    seen = max(report.world_size for report in runner.scouted)
    if 1 < settings.world_size < seen:
        raise InputError(f"world_size is {settings.world_size}, but the program itself runs {seen} ranks.")
    world_size = max(seen, settings.world_size)
    search.space = Space.of(replace(settings, world_size=world_size, min_size=max(settings.min_size, floor)))
    facts = merge_facts([report.facts for report in runner.scouted])
    search.facts = replace(facts, warnings=(), length=facts.length and max(1, facts.length * seen // world_size))
    scouted = search.replies[-1]
    if (world_size > seen or are_absent) and (budget := scouted.trial.budget_bytes):
        buckets = scouted.memory.gradients_bytes if scouted.memory and seen == 1 else 0  # DDP copies the gradients
        buffers = buckets + (0 if kind_of(runner.device_name).is_host else communicator_bytes(budget))
        _leave_room(search, runner, buffers, prose.room_for_ranks(world_size, buffers))


def _leave_room(search: Search, runner: ProgramRunner, room_bytes: int, reason: str) -> None:
    scouted = search.replies[-1]
    if budget := scouted.trial.budget_bytes:
        runner.leave_room(budget, room_bytes, reason)
        less = {name: getattr(scouted.trial, name) - room_bytes for name in ("budget_bytes", "cap_bytes")}
        search.replies[-1] = replace(scouted, trial=replace(scouted.trial, **less))


def device_name(device: object) -> str | None:
    if device is None or device == "auto":
        return None
    name = f"cuda:{device}" if isinstance(device, int) else str(device).replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", name):
        raise InputError(f'device must be cpu, cuda, mps, xpu or one such as "cuda:1", not {device!r}.')
    return name

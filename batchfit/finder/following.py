"""Follow a workload's whole run as a program, where short trials cannot stand for it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from batchfit.core.errors import BatchFitError, DoesNotFitError
from batchfit.core.records import Limit, Protection
from batchfit.core.requests import DataFacts, Runner, TrialReply
from batchfit.finder.program import after_scouting, scout
from batchfit.programs.runner import ProgramRunner
from batchfit.programs.workload_call import command_for
from batchfit.report import following as prose
from batchfit.report.progress import Progress
from batchfit.report.result import Result
from batchfit.report.text import first_line
from batchfit.runners.in_workers import WorkerRunner
from batchfit.search.space import Attempt, Space
from batchfit.trial.user_code import UserCode

if TYPE_CHECKING:
    from batchfit.trial.workload import Workload

_LARGE_PILE = 0.1  # of the cap


def followed(
    short: Result,
    workload: Workload,
    runner: Runner,
    facts: DataFacts,
    space: Space,
    replies: list[TrialReply],
    progress: Progress,
) -> Result:
    """``short`` is the result of the short trials. The whole run can only lower its size."""
    if not workload.may_be_followed:
        return short
    final, code = reply_behind(short, replies), code_of(workload)
    if not (reason := reason_to_follow(workload, final, code)):
        return short
    if not isinstance(runner, WorkerRunner) or space.settings.world_size > 1:
        obstacle = prose.SEVERAL_RANKS if runner.isolated else prose.NO_PROCESS
        return _warned(short, prose.NOT_FOLLOWED.format(reason=reason, obstacle=obstacle))

    progress.say(prose.FOLLOWING.format(reason=reason))
    space = space.up_to(short.batch_size, Limit.MEMORY)
    sent, whole_replies = runner.hand_over(), list[TrialReply]()
    with command_for(sent, least_steps=0 if final.growth_warning else code.steps_to_see()) as command:
        program = ProgramRunner(command, space.settings, runner.device_name, None, sent.caller, code.lines())
        try:
            scout(program, space, whole_replies, progress)
            own_facts = replace(facts, warnings=(), heaviest_sample="", ordered_data="")
            # Mostly the size stands, and one run proves it. Beside a large pile it cannot, and a probe comes first.
            scouted = whole_replies[-1].trial
            has_pile = max(scouted.piled_bytes.values(), default=0) > _LARGE_PILE * (scouted.cap_bytes or 0)
            first = None if has_pile else Attempt.validating(space.ceiling)
            whole = after_scouting(program, own_facts, space, whole_replies, progress, first)
        except DoesNotFitError as error:
            error.trials = [*short.trials, *error.trials]
            raise
        except BatchFitError as error:
            obstacle = prose.IT_FAILED.format(error=first_line(str(error)))
            return _warned(short, prose.NOT_FOLLOWED.format(reason=reason, obstacle=obstacle))
        finally:
            replies += whole_replies
    return _joined(short, whole, [*runner.warnings, *facts.warnings, *final.warnings], final, workload.has_known_end())


def reply_behind(result: Result, replies: list[TrialReply]) -> TrialReply:
    return next(one for one in reversed(replies) if one.trial.fits and one.trial.batch_size == result.batch_size)


def code_of(workload: Workload) -> UserCode:
    return UserCode([*workload.user_code(), *workload.data_code()])


def reason_to_follow(workload: Workload, final: TrialReply, code: UserCode | None = None) -> str:
    return final.change or workload.known_change() or (code or code_of(workload)).change()


def _joined(short: Result, whole: Result, lasting: list[str], final: TrialReply, has_known_end: bool) -> Result:
    """``lasting`` are the short search's warnings that hold at any size."""
    is_kept = whole.batch_size == short.batch_size
    earlier = short.warnings if is_kept else [*lasting, *filter(None, [final.growth_warning])]
    if has_known_end and whole.coverage and whole.coverage.reached_end:  # then the growth has been counted
        earlier = [warning for warning in earlier if warning != final.growth_warning]
    held_back = sorted({*short.held_back_writes, *whole.held_back_writes})
    return replace(
        whole,
        max_batch_size=short.max_batch_size if is_kept else whole.max_batch_size,
        limited_by=short.limited_by if is_kept else whole.limited_by,
        trials=[*short.trials, *whole.trials],
        warnings=prose.joined_warnings([*earlier, *whole.warnings]),
        assumptions=short.assumptions,
        throughput=short.throughput,
        held_back_writes=held_back,
        protection=Protection.weakest([short.protection, whole.protection]),
    )


def _warned(result: Result, warning: str) -> Result:
    return replace(result, warnings=[*result.warnings, warning])

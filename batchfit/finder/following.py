"""Follow a workload's whole run as a program, where short trials cannot stand for it."""

from dataclasses import replace

from batchfit.core.errors import BatchFitError, DoesNotFitError
from batchfit.core.log import logger
from batchfit.core.records import Limit, Protection
from batchfit.core.requests import TrialReply
from batchfit.finder.program import scout, search_after_scouting
from batchfit.finder.state import Search
from batchfit.programs.runner import ProgramRunner
from batchfit.programs.workload_call import command_for
from batchfit.report import following as prose
from batchfit.report.result import Result
from batchfit.report.text import first_line
from batchfit.runners.in_workers import WorkerRunner
from batchfit.search.space import Attempt
from batchfit.trial.user_code import UserCode
from batchfit.trial.workload import Workload

_LARGE_PILE = 0.1  # of the cap; beside it the short trials' size cannot stand, so a probe comes first


def follow(search: Search, workload: Workload, short: Result) -> Result:
    """``short`` is the result of the short trials. The whole run can only lower its size."""
    if not workload.may_be_followed:
        return short
    runner = search.runner
    final = search.latest_fit(short.batch_size)
    code = code_of(workload)
    if not (reason := reason_to_follow(workload, final, code)):
        logger.info("the run is not followed, since nothing shows that it changes as it goes")
        return short
    if not runner.isolated:
        return _not_followed(short, reason, "following it takes another process")
    if not isinstance(runner, WorkerRunner) or search.space.settings.world_size > 1:
        return _not_followed(short, reason, "a run on several ranks is followed only as a program")

    logger.info("the whole run is followed, since %s", reason)
    search.progress.say(f"following the whole run, since {reason}")
    following = search.branch(search.space.up_to(short.batch_size, Limit.MEMORY))
    following.facts = replace(search.facts, warnings=(), heaviest_sample="", ordered_data="")
    sent = runner.hand_over()
    with command_for(sent, least_steps=0 if final.growth_warning else code.steps_to_see()) as command:
        program = ProgramRunner(command, following.space.settings, runner.device_name, None, sent.caller, code.lines())
        try:
            scout(following, program)
            whole = search_after_scouting(following, program, _first_attempt(following))
        except DoesNotFitError as error:
            error.trials = [*short.trials, *error.trials]
            raise
        except BatchFitError as error:
            return _not_followed(short, reason, f"following it failed ({first_line(str(error))})")
        finally:
            search.replies += following.replies
    lasting = [*runner.warnings, *search.facts.warnings, *final.warnings]
    return _joined(short, whole, lasting, final, workload.has_known_end())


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
        unseen=prose.joined_warnings(whole.unseen),
        assumptions=short.assumptions,
        throughput=short.throughput,
        held_back_writes=held_back,
        protection=Protection.weakest([short.protection, whole.protection]),
    )


def _first_attempt(following: Search) -> Attempt | None:
    scouted = following.trials[-1]
    if max(scouted.piled_bytes.values(), default=0) > _LARGE_PILE * (scouted.cap_bytes or 0):
        return None
    return Attempt.validating(following.space.ceiling, "the short trials' size mostly stands, and one run proves it")


def _not_followed(result: Result, reason: str, obstacle: str) -> Result:
    warning = (
        f"The run may change as it goes, since {reason}. Only its first steps were sized, because {obstacle}. Later "
        "work may need more memory: size the script itself, with batchfit find -- python train.py --batch-size "
        "{batch_size}"
    )
    return replace(result, validated=False, warnings=[warning, *result.warnings], unseen=[warning, *result.unseen])

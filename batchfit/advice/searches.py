"""Run a search for today's run and for each change, and make advice of their results."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchfit.advice.applying import applied
from batchfit.advice.change import Change
from batchfit.advice.code import code_for
from batchfit.advice.combining import Answer, explore
from batchfit.advice.survey import Survey, survey
from batchfit.api import find_batch_size, with_launched_ranks
from batchfit.core.errors import BatchFitError, DoesNotFitError, ModelLeftOnHostError
from batchfit.core.records import Option
from batchfit.core.settings import Settings
from batchfit.devices.backends import resolve_device
from batchfit.devices.kinds import kind_of
from batchfit.estimates.api import estimate_batch_size
from batchfit.estimates.gpus import Gpu
from batchfit.report import advice_text as prose
from batchfit.report.advice import Advice
from batchfit.report.errors import ASK_FOR_ADVICE
from batchfit.report.progress import Progress, is_first_rank
from batchfit.report.result import Result
from batchfit.report.text import first_line
from batchfit.runners.process.template import shared_template
from batchfit.workloads.user import UserWorkload

_TIMED_VALIDATION_STEPS = 6  # three of them are ordinary, and not the first


class Searches:
    def __init__(self, arguments: dict[str, Any], workload: UserWorkload, settings: Settings, gpu: Gpu | None) -> None:
        self._workload = workload
        self._settings = settings
        self._gpu = gpu
        self._progress = Progress(settings.progress and is_first_rank())
        # Left to itself, a search would turn to the lean loop, which is one of the changes.
        self._arguments = {**arguments, "progress": False, "loop": workload.loop or "ordinary"}
        if gpu:
            self._device = gpu.name
        else:
            device = arguments.get("device")
            self._device = self._arguments["device"] = resolve_device(
                workload.accelerator() if device is None else device
            )
            self._arguments["validation_steps"] = max(settings.validation_steps or 0, _TIMED_VALIDATION_STEPS)
            self._settings = with_launched_ranks(settings)
        self._outcomes: dict[tuple[str, ...], Result | str] = {}  # by the changes' names; a text says why there is none

    def advice(self) -> Advice:
        with shared_template(real_speed=kind_of(self._device).is_host):
            advice = self._today()
            try:
                with self._progress.doing(prose.SURVEYING):
                    found = survey(self._workload, self._settings, self._device, self._gpu)
                advice.warnings.extend(found.warnings)
                today = (
                    Answer(advice.batch_size, advice.limited_by)
                    if advice.limited_by and advice.batch_size
                    else Answer(0)
                )
                for changes in explore(found.changes, today, self._attempt):
                    advice.options.append(self._option(changes, found, advice))
                    advice.options.sort(key=lambda option: (-(option.batch_size or 0), len(option.changes)))
            except KeyboardInterrupt:
                Progress(is_first_rank()).say(f"{prose.INTERRUPTED}\n{advice}")
                raise
        return advice

    def _today(self) -> Advice:
        advice = Advice(None, [], self._device, estimated_for=self._gpu.name if self._gpu else None)
        try:
            result = self._search(())
        except DoesNotFitError as error:
            self._progress.say(prose.describe_attempt((), None, prose.NOTHING_FITS), "dim")
            return replace(advice, note=str(error).replace(ASK_FOR_ADVICE, "").strip())
        return replace(
            advice,
            batch_size=result.batch_size,
            limited_by=result.limited_by,
            validated=result.validated,
            seconds_per_sample=self._seconds_per_sample(result),
            warnings=list(result.warnings),
        )

    def _attempt(self, changes: Sequence[Change]) -> Answer | None:
        names = _names(changes)
        answer = None
        outcome: Result | str = next((change.obstacle for change in changes if change.obstacle), "")
        try:
            if not outcome:
                outcome = result = self._search(changes)
                answer = Answer(result.batch_size, result.limited_by)
        except ModelLeftOnHostError:
            raise
        except DoesNotFitError:
            outcome = prose.NOTHING_FITS
            answer = Answer(0)
        except BatchFitError as error:
            outcome = prose.IT_FAILED.format(error=first_line(str(error)))
        if isinstance(outcome, str):
            self._progress.say(prose.describe_attempt(names, None, outcome), "dim")
        self._outcomes[names] = outcome
        return answer

    def _search(self, changes: Sequence[Change]) -> Result:
        names = _names(changes)
        with self._progress.doing(prose.describe_sizing(names)), contextlib.ExitStack() as undo:
            try:
                arguments = undo.enter_context(applied(changes, self._arguments))
            except Exception as error:  # the change's code met a model that it does not suit
                raise BatchFitError(f"{type(error).__name__}: {error}") from error
            result = estimate_batch_size(**arguments) if self._gpu else find_batch_size(**arguments)
        self._progress.say(prose.describe_attempt(names, result.batch_size))
        return result

    def _option(self, changes: Sequence[Change], found: Survey, today: Advice) -> Option:
        names = _names(changes)
        outcome = self._outcomes[names]
        result = outcome if isinstance(outcome, Result) else None
        steps = result.plan.accumulation_steps if result else 1
        seconds = self._seconds_per_sample(result) if result else None
        return Option(
            changes=names,
            batch_size=result.batch_size if result else None,
            code=code_for(changes, self._workload, found, steps),
            cost=prose.describe_cost(names, [change.cost for change in changes], seconds, today.seconds_per_sample),
            limited_by=result.limited_by if result else None,
            validated=bool(result and result.validated),
            seconds_per_sample=seconds,
            note=outcome if isinstance(outcome, str) else "",
            warnings=tuple(warning for warning in result.warnings if warning not in today.warnings) if result else (),
        )

    def _seconds_per_sample(self, result: Result) -> float | None:
        """Of the validation. A run that was followed to its end has that among its earlier trials."""
        timed = [t.seconds_per_sample for t in result.trials if t.fits and t.validation and t.seconds_per_sample]
        return timed[-1] if timed and not self._gpu else None


def _names(changes: Sequence[Change]) -> tuple[str, ...]:
    return tuple(str(change.name) for change in changes)

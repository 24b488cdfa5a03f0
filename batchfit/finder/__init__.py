"""Size a workload: search with short trials, and then follow its whole run if that changes as it goes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from batchfit.core.requests import DataFacts, Runner, TrialReply
from batchfit.core.settings import Settings
from batchfit.finder.crowding import started
from batchfit.finder.loop import reporting, run_trials
from batchfit.finder.throughput import by_objective
from batchfit.report.progress import Progress
from batchfit.report.result import Result
from batchfit.search.space import Space

if TYPE_CHECKING:
    from batchfit.trial.workload import Workload


def search(workload: Workload, space: Space, device_name: str, warnings: Sequence[str] = ()) -> Result:
    from batchfit.finder.following import followed

    def find(exits: contextlib.ExitStack, replies: list[TrialReply], progress: Progress) -> Result:
        runner, facts = opened(workload, space.settings, device_name, exits, progress, warnings)
        result = run_trials(runner, facts, space, replies, progress)
        result = by_objective(result, runner, facts, space, replies, progress)
        return followed(result, workload, runner, facts, space, replies, progress)

    return reporting(find, space.settings.progress)


def opened(
    workload: Workload,
    settings: Settings,
    device_name: str,
    exits: contextlib.ExitStack,
    progress: Progress,
    warnings: Sequence[str] = (),
) -> tuple[Runner, DataFacts]:
    from batchfit.runners.choose import open_runner

    def start() -> tuple[Runner, DataFacts]:
        return exits.enter_context(open_runner(workload, settings, device_name))

    first_warnings = list(warnings)
    with progress.doing("starting a worker and scanning the data"):
        runner, facts = started(start, device_name, progress, first_warnings)
    runner.warnings += first_warnings
    return runner, facts

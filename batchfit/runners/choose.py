"""Choose where trials run."""

import contextlib
from collections.abc import Iterator

from batchfit.core.errors import CannotSendError
from batchfit.core.requests import DataFacts, Runner
from batchfit.core.settings import Settings
from batchfit.report import messages
from batchfit.runners.in_process import InProcessRunner
from batchfit.runners.in_workers import WorkerRunner
from batchfit.runners.launched_ranks import LaunchedRanks
from batchfit.trial.workload import Workload


@contextlib.contextmanager
def open_runner(workload: Workload, settings: Settings, device_name: str) -> Iterator[tuple[Runner, DataFacts]]:
    """A runner that has profiled the data. On leaving, its processes are gone and the caller's state is back."""
    with contextlib.ExitStack() as exits:
        ranks = exits.enter_context(_joined()) if min(LaunchedRanks.world_size(), settings.world_size) > 1 else None
        reason = 'isolation="none" was asked for.'
        if settings.isolation != "none":
            try:
                with contextlib.ExitStack() as attempt:
                    runner: WorkerRunner | InProcessRunner = WorkerRunner(
                        workload, settings, device_name, attempt, ranks
                    )
                    facts = runner.profile()
                    exits.enter_context(attempt.pop_all())
            except CannotSendError as error:
                if settings.isolation == "process" or settings.world_size > 1:
                    raise CannotSendError(f"{error} {messages.MAKE_SENDABLE}") from None
                reason = str(error)
            else:
                yield runner, facts
                return
        runner = InProcessRunner(workload, settings, device_name, exits)
        runner.warnings.append(messages.IN_PROCESS.format(reason=reason))
        yield runner, runner.profile()


@contextlib.contextmanager
def _joined() -> Iterator[LaunchedRanks]:
    ranks = LaunchedRanks()
    try:
        yield ranks
    except BaseException as error:
        ranks.leave(error)
        raise
    finally:
        with contextlib.suppress(RuntimeError):  # the store's host may be gone
            ranks.finish()

"""Choose where trials run."""

import contextlib
from collections.abc import Iterator

from batchfit.core.errors import CannotSendError
from batchfit.core.requests import DataFacts, Runner
from batchfit.core.settings import Settings
from batchfit.runners.hand_over import YieldingRunner
from batchfit.runners.in_process import InProcessRunner
from batchfit.runners.launched_ranks import LaunchedRanks
from batchfit.runners.stations import Station
from batchfit.trial.workload import Workload


@contextlib.contextmanager
def open_runner(workload: Workload, settings: Settings, station: Station) -> Iterator[tuple[Runner, DataFacts]]:
    """A runner that has profiled the data. On leaving, its processes are gone and the caller's state is back."""
    has_ranks = station.is_real and min(LaunchedRanks.world_size(), settings.world_size) > 1
    with contextlib.ExitStack() as exits:
        ranks = exits.enter_context(_joined()) if has_ranks else None
        reason = 'isolation="none" was asked for.'
        if settings.isolation != "none" or not station.is_real:
            try:
                with contextlib.ExitStack() as attempt:
                    workers = YieldingRunner(workload, settings, station, attempt, ranks)
                    facts = workers.profile()
                    exits.enter_context(attempt.pop_all())
            except CannotSendError as error:
                if settings.isolation == "process" or settings.world_size > 1 or not station.is_real:
                    raise CannotSendError(
                        f"{error} Create it on first use, or pass functions that build the model and the loader."
                    ) from None
                reason = str(error)
            else:
                yield workers, facts
                return
        runner = InProcessRunner(workload, settings, station.name, exits)
        runner.warnings.append(f"The search ran in this process, so no fresh process has validated the size: {reason}")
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

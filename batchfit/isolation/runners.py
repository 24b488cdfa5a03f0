"""Choose where trials run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from batchfit.errors import CannotSendError
from batchfit.isolation.in_process import InProcessRunner
from batchfit.isolation.in_workers import WorkerRunner
from batchfit.isolation.peers import Peers
from batchfit.job import DataFacts, Runner
from batchfit.settings import Settings
from batchfit.workloads.base import Workload


@contextlib.contextmanager
def open_runner(workload: Workload, settings: Settings, device_name: str) -> Iterator[tuple[Runner, DataFacts]]:
    """A runner that has surveyed the data. On leaving, its processes are gone and the caller's state is back."""
    with contextlib.ExitStack() as exits:
        peers = exits.enter_context(_joined()) if min(Peers.world_size(), settings.world_size) > 1 else None
        reason = 'isolation="none" was asked for.'
        if settings.isolation != "none":
            try:
                with contextlib.ExitStack() as attempt:
                    runner: Runner = WorkerRunner(workload, settings, device_name, attempt, peers)
                    facts = runner.survey()
                    exits.enter_context(attempt.pop_all())
            except CannotSendError as error:
                if settings.isolation == "process" or settings.world_size > 1:
                    advice = "Create it on first use, or pass functions that build the model and the loader."
                    raise CannotSendError(f"{error} {advice}") from None
                reason = str(error)
            else:
                yield runner, facts
                return
        runner = InProcessRunner(workload, settings, device_name, exits)
        runner.warnings.append(f"The search ran in this process, so no fresh process has validated the size: {reason}")
        yield runner, runner.survey()


@contextlib.contextmanager
def _joined() -> Iterator[Peers]:
    peers = Peers()
    try:
        yield peers
    except BaseException as error:
        peers.leave(error)
        raise
    finally:
        with contextlib.suppress(RuntimeError):  # the store's host may be gone
            peers.finish()

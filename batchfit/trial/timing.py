"""A trial that only measures speed: ordinary batches, with nothing watching the steps."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from batchfit._compat import dynamo
from batchfit.core.requests import Failure, TrialReply, TrialRequest
from batchfit.data.source import BatchSource
from batchfit.trial.execute import TrialExecution, TrialSetup
from batchfit.trial.schedule import Schedule
from batchfit.trial.stopwatch import MOST_STEPS, Stopwatch


def run_trial(setup: TrialSetup, request: TrialRequest) -> TrialReply:
    return (TimedExecution if request.is_timing else TrialExecution)(setup, request).run()


class TimedExecution(TrialExecution):
    def __init__(self, setup: TrialSetup, request: TrialRequest) -> None:
        super().__init__(setup, request)
        self._schedule = schedule = TimedSchedule(request, self._recorder, self._control, self._queues)
        self._stopwatch = schedule.stopwatch = Stopwatch(setup.device, setup.any_rank)

    def run(self) -> TrialReply:
        return replace(super().run(), timed=self._stopwatch.timed())

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with dynamo.on_compilation(self._on_compilation):
            yield

    def _on_compilation(self) -> None:
        self._recorder.compilations += 1
        self._stopwatch.on_compilation()

    def _rejection(self) -> None:
        return None

    def _replay(self) -> tuple[Failure | None, int | None]:
        return None, None


class TimedSchedule(Schedule):
    """Epoch after epoch of the loader's own batches."""

    stopwatch: Stopwatch

    def most_batches(self, sources: Sequence[BatchSource]) -> int:
        return MOST_STEPS * self._request.accumulation_steps

    def evaluation_is_due(self) -> bool:
        return False

    def steps(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        stopwatch, searched = self.stopwatch, next((one for one in sources if one.must_fill), sources[0])
        self._sources.update(sources)
        for source in sources:
            source.serve_short_batches()
            stopwatch.see_loader(source.loader)
        while not stopwatch.is_done and self.steps_served < MOST_STEPS:
            samples = 0
            for left in reversed(range(self._request.accumulation_steps)):
                with stopwatch.fetching():
                    taken = [source.ordinary() for source in sources]
                samples, self.steps_served = samples + searched.last_samples, self.steps_served + (not left)
                yield taken
            stopwatch.end_step(samples)

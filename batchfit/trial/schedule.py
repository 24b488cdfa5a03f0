"""The order of a trial's batches. Taking them is all that a workload does to be measured and stopped."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from batchfit.core.requests import TrialRequest
from batchfit.data.last_batch import last_batch_size, short_batches
from batchfit.data.loaders import length_of
from batchfit.data.one_shot import batches_of
from batchfit.data.source import BatchSource
from batchfit.memory.longer_run import SANITY_BATCHES
from batchfit.trial.control import MOST_EXTRA_STEPS, Control
from batchfit.trial.host_queues import HostQueues
from batchfit.trial.kernel_tuning import tuning_anew
from batchfit.trial.recorder import Recorder
from batchfit.trial.user_code import Counts


class Schedule:
    """An ordinary step, the worst batches, another ordinary step, then evaluation. Longer trials go round again.

    A worst batch thus meets the optimizer's state, and comes last in its step, when gradients are alive too.
    """

    def __init__(self, request: TrialRequest, recorder: Recorder, control: Control, queues: HostQueues) -> None:
        self._request, self._recorder, self._control, self._queues = request, recorder, control, queues
        self.counts = Counts()
        self.lead = 0  # ordinary steps, with an evaluation of their own, that come before all that
        self.steps_served = self._planned = self._short_step = 0
        self.scan_was_partial = self.trains = self._is_in_step = False
        self._sources: set[BatchSource] = set()
        self._until_closed = contextlib.ExitStack()

    def most_batches(self, sources: Sequence[BatchSource]) -> int:
        return (self._steps_for(sources) + MOST_EXTRA_STEPS + 4) * self._request.accumulation_steps

    @property
    def is_replayed(self) -> bool:
        return self._recorder.trace is not None

    def evaluation_is_due(self) -> bool:
        """Between batches: whether the latest ended a step that evaluation follows."""
        return self._is_in_step and self.steps_served in (self.lead, self._planned, self._short_step)

    def steps(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        """A batch from each source for every micro-batch, for as long as the control wants steps."""
        request, recorder, period = self._request, self._recorder, _period(sources)
        self._planned, self.trains = self._steps_for(sources), trains
        for step in itertools.count():
            self.end_step()
            if not self._control.wants_step(recorder.recording, self._planned, recorder.trace is not None):
                recorder.stop_trace()
                yield from self._end_of_epoch(sources, trains)
                return
            turn = (step - self.lead) % period - 1
            has_worst = self.lead < step < self._planned and 0 <= turn < period - 2
            recorder.start_step("worst" if has_worst else "ordinary", trains)
            for left in reversed(range(request.accumulation_steps)):
                self.steps_served, self._is_in_step = step + (not left), not left
                yield self._taken(sources, turn if has_worst and not left else None, request.size)

    def evaluation(self, sources: Sequence[BatchSource], brief: bool = False) -> Iterator[list[object]]:
        """A short pass: the worst batches between ordinary ones. Empty data gives none."""
        self.end_step()
        worst = 0 if brief else max(len(source.worst) for source in sources)
        with contextlib.suppress(StopIteration):
            # A second batch meets what the first has left alive.
            is_single = brief or all(length_of(source.loader) == 1 for source in sources)
            for turn in [None] if is_single and not worst else [None, *range(worst), None]:
                yield self._evaluated(sources, turn)
            if self._short_step and any(map(_last_batch_size, sources)):
                yield self._short(sources)

    def sanity_check(self, sources: Sequence[BatchSource]) -> Iterator[list[object]]:
        """An evaluation before any training, which the trainer cuts short: the first batches, then the worst ones."""
        first = min(SANITY_BATCHES, max(length_of(source.loader) or SANITY_BATCHES for source in sources))
        with contextlib.suppress(StopIteration):
            for turn in [*[None] * first, *range(max(len(source.worst) for source in sources))]:
                yield self._evaluated(sources, turn)

    def leave_training_if_due(self) -> None:
        """Before a trainer prepares to evaluate. Replays repeat the last step, and must not repeat that with it."""
        if self.evaluation_is_due() and self.steps_served > self.lead:
            self._recorder.leave_out()

    def end_step(self) -> None:
        """A step whose batches have all been taken is over when the run asks for anything else."""
        if self._is_in_step:
            self._is_in_step = False
            if self._short_step:  # these would read as a break in the trends, and as recompiling without end
                return
            self._recorder.end_step()
            if self.steps_served == 1:
                self._control.cap()  # the workload's own set-up may have replaced it
                self._control.scale_waste(self._recorder.recording)
            self._control.follow_budget()

    def close(self) -> None:
        self._until_closed.close()
        self.counts.close()
        while self._sources:
            source = self._sources.pop()
            self.scan_was_partial |= source.scan_was_partial
            source.close()

    def _end_of_epoch(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        """The short last batch is compiled anew, and its kernels are tuned on copies, in a cache that is cut up.

        The graph that comes of it serves the full batches too, so the worst one follows.
        """
        has_short = any(map(_last_batch_size, sources))
        if not self._control.wants_short_batch(has_short and self._recorder.compilations > 0):
            return
        self._short_step = self.steps_served + 1
        self._until_closed.enter_context(tuning_anew(self._recorder.recording))
        for step in (self._short_step, self._short_step + 1):
            self._recorder.start_step("ordinary", trains)
            for left in reversed(range(self._request.accumulation_steps)):
                self.steps_served, self._is_in_step = step - bool(left), not left
                is_short = step == self._short_step and not left
                yield (
                    self._short(sources) if is_short else self._taken(sources, None if left else 0, self._request.size)
                )
            self.end_step()

    def _short(self, sources: Sequence[BatchSource]) -> list[object]:
        sizes = list(map(_last_batch_size, sources))
        taken = [
            next(batches_of(short_batches(source.loader, size))) if size else source.ordinary()
            for source, size in zip(sources, sizes, strict=True)
        ]
        self._recorder.batch_taken(taken, max(sizes), sizes[0])
        return taken

    def _evaluated(self, sources: Sequence[BatchSource], worst: int | None) -> list[object]:
        self._recorder.start_step("evaluation", trains=False)
        return self._taken(sources, worst, sum(source.size for source in sources))

    def _taken(self, sources: Sequence[BatchSource], worst: int | None, samples: int) -> list[object]:
        self._sources.update(sources)
        taken = [source.ordinary() if worst is None else source.heavy(worst) for source in sources]
        for source, batch in zip(sources, taken, strict=True) if worst is None else ():
            self._queues.see(id(source.scan), source.loader, batch, source.size)
        if self._request.validation:
            self.counts.look()
        in_first = sources[0].last_samples
        self._recorder.batch_taken(taken, in_first if sources[0].sizes_vary else samples, in_first)
        return taken

    def _steps_for(self, sources: Sequence[BatchSource]) -> int:
        if self._recorder.trace is None and not any(source.worst for source in sources):
            return max(self._request.steps, self.lead + 2)  # all steps are alike, so those that lead count too
        return self.lead + max(self._request.steps, _period(sources))


def _last_batch_size(source: BatchSource) -> int:
    return last_batch_size(source.loader, source.scan.length)


def _period(sources: Sequence[BatchSource]) -> int:
    return max(1, *(len(source.worst) for source in sources)) + 2

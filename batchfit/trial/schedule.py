"""Serve a workload its batches. Taking them is all that it does to be measured and stopped."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from batchfit.data.last_batch import last_batch_size, short_batches
from batchfit.data.loaders import length_of
from batchfit.data.one_shot import batches_of
from batchfit.data.source import BatchSource
from batchfit.memory.longer_run import SANITY_BATCHES
from batchfit.pacing import short, timed
from batchfit.trial.host_queues import note_queue
from batchfit.trial.kernel_tuning import tuning_anew
from batchfit.trial.run import TrialRun
from batchfit.trial.signs import Signs
from batchfit.trial.stopwatch import Stopwatch

_TRACED_STEP = 2


class Schedule:
    """Follows the short pacing, or the timed one, and announces each batch and step to the trial.

    A worst batch comes last in its step, when gradients are alive too. Evaluation follows the planned steps.
    """

    def __init__(self, trial: TrialRun) -> None:
        self.signs = Signs()
        self.lead = 0  # ordinary steps, with an evaluation of their own, that come before all that
        self.steps_served = 0
        self.trains = False
        self._trial = trial
        self._request = trial.request
        self._recorder = trial.recorder
        self._recording = trial.recording
        self._planned_steps = 0
        self._short_step = 0  # the one with the epoch's short last batch, once that is served
        self._is_in_step = False
        self._sources: set[BatchSource] = set()
        self._until_closed = contextlib.ExitStack()

    def most_batches(self, sources: Sequence[BatchSource]) -> int:
        if self._request.is_timing:
            return timed.MOST_STEPS * self._request.accumulation_steps
        # With the two steps of an epoch's end, and those that a trainer takes ahead.
        return (self._plan(sources).steps + short.MOST_EXTRA_STEPS + 4) * self._request.accumulation_steps

    @property
    def is_replayed(self) -> bool:
        return self._recording.allocations.is_open

    def evaluation_is_due(self) -> bool:
        """Between batches: whether the latest ended a step that evaluation follows."""
        return self._is_in_step and self.steps_served in (self.lead, self._planned_steps, self._short_step)

    def steps(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        """A batch from each source for every micro-batch, for as long as the pacing wants steps."""
        if self._trial.stopwatch:
            return self._timed_steps(sources, self._trial.stopwatch)
        return self._short_steps(sources, trains)

    def evaluation(self, sources: Sequence[BatchSource], brief: bool = False) -> Iterator[list[object]]:
        """A short pass: the worst batches between ordinary ones. Empty data gives none."""
        self.end_step()
        worst = 0 if brief else max(len(source.worst) for source in sources)
        with contextlib.suppress(StopIteration):
            # A second batch meets what the first has left alive.
            is_single = brief or all(length_of(source.loader) == 1 for source in sources)
            for turn in [None] if is_single and not worst else [None, *range(worst), None]:
                yield self._take_for_evaluation(sources, turn)
            if self._short_step and any(map(_last_batch_size, sources)):
                yield self._take_short(sources)

    def sanity_check(self, sources: Sequence[BatchSource]) -> Iterator[list[object]]:
        """An evaluation before any training, which the trainer cuts short: the first batches, then the worst ones."""
        first = min(SANITY_BATCHES, max(length_of(source.loader) or SANITY_BATCHES for source in sources))
        with contextlib.suppress(StopIteration):
            for turn in [*[None] * first, *range(max(len(source.worst) for source in sources))]:
                yield self._take_for_evaluation(sources, turn)

    def leave_training_if_due(self) -> None:
        """Before a trainer prepares to evaluate. Replays repeat the last step, and must not repeat that with it."""
        if self.evaluation_is_due() and self.steps_served > self.lead:
            self._recorder.leave_out()

    def end_step(self) -> None:
        """A step whose batches have all been taken is over when the run asks for anything else."""
        self.signs.end_turn()
        # Those of an epoch's end would read as a break in the trends, and as recompiling without end.
        is_recorded = self._is_in_step and not self._short_step
        self._is_in_step = False
        if is_recorded:
            self._trial.end_step()

    def close(self) -> None:
        self._until_closed.close()
        self.signs.close()
        if any(source.scan_was_partial for source in self._sources):
            self._recording.notes.unseen.append(
                "The scan of the loader's batches was partial. If later ones can be larger, the size may not "
                "survive them; raise scan_seconds, or return a DataLoader so that single samples can be scanned."
            )
        while self._sources:
            self._sources.pop().close()

    def _plan(self, sources: Sequence[BatchSource]) -> short.ShortPlan:
        return short.plan(self._recording, self.lead, max(len(source.worst) for source in sources))

    def _short_steps(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        plan = self._plan(sources)
        self._planned_steps = plan.steps
        self.trains = trains
        for step in itertools.count():
            self.end_step()
            if not self._wants_step(plan):
                break
            worst = plan.worst_at(step)
            self._recorder.start_step("ordinary" if worst is None else "worst", trains)
            for is_last in self._micro_batches():
                yield self._take(sources, worst if is_last else None, self._request.size)
        self._recorder.stop_trace()
        yield from self._end_of_epoch(sources, trains)

    def _wants_step(self, plan: short.ShortPlan) -> bool:
        """For as long as any rank does."""
        is_planned = len(self._recording.steps) < plan.steps
        doubt = "" if is_planned else short.doubt(self._recording, plan)
        if doubt:
            self._recording.note_decision(f"it went on after its {plan.steps} planned steps, since {doubt}")
        return self._trial.any_rank(is_planned or bool(doubt))

    def _micro_batches(self) -> Iterator[bool]:
        """For each of a step's micro-batches, whether it is the last."""
        for _ in range(self._request.accumulation_steps - 1):
            yield False
        self.steps_served += 1
        self._is_in_step = not self._request.is_timing
        yield True

    def _timed_steps(self, sources: Sequence[BatchSource], stopwatch: Stopwatch) -> Iterator[list[object]]:
        """Epoch after epoch of the loader's own batches."""
        searched = next((source for source in sources if source.must_fill), sources[0])
        self._sources.update(sources)
        for source in sources:
            source.serve_short_batches()
            stopwatch.see_loader(source.loader)
        while not stopwatch.is_done and self.steps_served < timed.MOST_STEPS:
            samples = 0
            for _ in self._micro_batches():
                with stopwatch.fetching():
                    taken = [source.ordinary() for source in sources]
                samples += searched.last_samples
                yield taken
            stopwatch.end_step(samples)

    def _end_of_epoch(self, sources: Sequence[BatchSource], trains: bool) -> Iterator[list[object]]:
        """The short last batch is compiled anew, and its kernels are tuned on copies, in a cache that is cut up.

        The graph that comes of it serves the full batches too, so the worst one follows.
        """
        will_compile = self._recording.compilations > 0 and any(map(_last_batch_size, sources))
        if not self._request.validation or not self._trial.any_rank(will_compile):
            return
        self._recording.note_decision("it ran an epoch's short last batch, since the model is compiled anew for that")
        self._short_step = self.steps_served + 1
        self._until_closed.enter_context(tuning_anew(self._recording))
        for is_short in (True, False):
            self._recorder.start_step("ordinary", trains)
            for is_last in self._micro_batches():
                if is_last and is_short:
                    yield self._take_short(sources)
                else:
                    yield self._take(sources, 0 if is_last else None, self._request.size)
            self.end_step()

    def _take_short(self, sources: Sequence[BatchSource]) -> list[object]:
        self.signs.end_turn()
        sizes = list(map(_last_batch_size, sources))
        taken = [
            next(batches_of(short_batches(source.loader, size))) if size else source.ordinary()
            for source, size in zip(sources, sizes, strict=True)
        ]
        self._recorder.take_batch(taken, max(sizes), sizes[0])
        return taken

    def _take_for_evaluation(self, sources: Sequence[BatchSource], worst: int | None) -> list[object]:
        self._recorder.start_step("evaluation", trains=False)
        return self._take(sources, worst, sum(source.size for source in sources), self.steps_served > 0)

    def _take(
        self, sources: Sequence[BatchSource], worst: int | None, samples: int, is_evaluation: bool = False
    ) -> list[object]:
        self.signs.end_turn()
        self._sources.update(sources)
        taken = [source.ordinary() if worst is None else source.heavy(worst) for source in sources]
        if worst is None:
            for source, batch in zip(sources, taken, strict=True):
                note_queue(self._recording, id(source.scan), source.loader, batch, source.size)
        in_first = sources[0].last_samples
        self._recorder.take_batch(taken, in_first if sources[0].sizes_vary else samples, in_first)
        if self._request.validation:
            # Tracing is slow, and would be compiled with the model. The first step imports and sets up too much.
            is_telling = self.steps_served == _TRACED_STEP if self._is_in_step else is_evaluation
            self.signs.begin_turn(traces=is_telling and not self._recording.compilations)
        return taken


def _last_batch_size(source: BatchSource) -> int:
    return last_batch_size(source.loader, source.scan.length)

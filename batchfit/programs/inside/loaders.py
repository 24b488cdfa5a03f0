"""Stand between the program and its DataLoaders. Their lengths stay true, so that schedules hold."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

from torch.utils.data import DataLoader, IterableDataset

from batchfit._compat.lightning import end_epoch_with_next_batch
from batchfit.data.loaders import describe_loader, length_of
from batchfit.programs.inside.feed import Feed, batch_size_of
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.loops import ORDINARY, SMALL, Loop
from batchfit.programs.inside.pace import Pace
from batchfit.programs.inside.recorder import ProgramRecorder
from batchfit.programs.records import Learned, Order
from batchfit.report.programs import place
from batchfit.trial.host_queues import HostQueues
from batchfit.trial.kernel_tuning import tuning_anew


class Loaders:
    def __init__(
        self,
        order: Order,
        learned: Learned,
        pace: Pace,
        recorder: ProgramRecorder,
        tracer: LineTracer,
        beat: Callable[[], None],
    ) -> None:
        self.feeds: dict[str, Feed] = {}
        self.descriptions: dict[str, str] = {}
        self.keeps_last_batch: dict[str, bool] = {}
        self.queues = HostQueues(
            order.request, order.learned.device == "cpu", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        )
        self.read_elsewhere: set[str] = set()
        self.pace, self.recorder, self.original = pace, recorder, DataLoader.__iter__
        self.for_life = contextlib.ExitStack()
        self.before_next_pass: list[Callable[[], None]] = []
        self._order, self._learned, self._tracer, self._busy_beat = order, learned, tracer, beat
        self._datasets: dict[str, Callable[[], object]] = {}
        self._thread = threading.get_ident()

    def install(self) -> None:
        def iterate(loader: DataLoader) -> Iterator[object]:
            if self.recorder.is_paused or self.recorder.is_in_model:
                return self.original(loader)
            if threading.get_ident() != self._thread:
                self.read_elsewhere.add(f"the {type(loader.dataset).__name__} loader")
                return self.original(loader)
            return ServedPass(loader, self._loop_of(loader), self)

        DataLoader.__iter__ = iterate  # type: ignore[assignment]

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """What a dataset does is no step of the program, and the workers that it forks are no ranks."""
        self.recorder.is_paused = True
        self._tracer.stop()
        try:
            yield
        finally:
            self._tracer.start()
            self.recorder.is_paused = False

    def worst_batches(self, loader: DataLoader, loop: Loop) -> list[Callable[[], object]]:
        feed = self.feeds[loop.name]
        if is_first := feed.scan is None:
            self._busy_beat()
        with self.fetching():
            worst = feed.worst_batches(loader)
        if is_first:
            self.pace.clock.pause()
        if len(worst) != loop.worst_count:
            loop.worst_count = len(worst)
            loop.prove()
        return worst

    @property
    def validates(self) -> bool:
        return self._order.request.validation

    def validates_compiled(self) -> bool:
        return self.validates and self._order.learned.compiles

    def _loop_of(self, loader: DataLoader) -> Loop:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        caller = next((f for f in frames if os.path.abspath(f.f_code.co_filename) in self._tracer.sources), None)
        dataset = loader.dataset
        where = place(caller.f_code.co_filename, caller.f_lineno) if caller else f"the {type(dataset).__name__} loader"
        name = f"{where} ({describe_loader(loader)})"
        # A dataset that has replaced another goes on with its loop. One beside it has its own.
        while (other := self._datasets.get(name, lambda: None)()) is not None and other is not dataset:
            name += "+"
        del other
        with contextlib.suppress(TypeError):  # a list
            self._datasets[name] = weakref.ref(dataset)
        if name not in self.pace.loops:
            known = self._order.learned
            can_lighten = loader.batch_sampler is not None and not known.compiles and name not in known.never_lightened
            self.pace.loops[name] = Loop(name, where, is_range=False, can_lighten=can_lighten)
            self.feeds[name] = Feed(name, self._learned.scans, self._order.settings.scan_seconds)
        self.pace.loops[name].batch_size = batch_size_of(loader)
        self.descriptions[name] = describe_loader(loader)
        self.keeps_last_batch[name] = not getattr(loader.batch_sampler, "drop_last", True)
        return self.pace.loops[name]


class ServedPass:
    """What ``iter(loader)`` gives the program."""

    def __init__(self, loader: DataLoader, loop: Loop, loaders: Loaders) -> None:
        while loaders.before_next_pass and loop.trains:
            loaders.before_next_pass.pop()()
        self._loader, self._loaders, self._feed = loader, loaders, loaders.feeds[loop.name]
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._run = loaders.pace.begin(loop, None if self._is_stream else length_of(loader))
        self._worst: list[Callable[[], object]] | None = None
        self._ordinary: Iterator[object] | None = None
        self._small: Iterator[object] | None = None
        self._is_counted_by_trainer = False

    def __iter__(self) -> ServedPass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> object:
        run, loaders, pace = self._run, self._loaders, self._loaders.pace
        if not loaders.is_own_thread():
            loaders.read_elsewhere.add(run.loop.where)
            return next(self._ordinary_batches())
        if not run.is_open:
            raise StopIteration
        pace.arrive(run)
        try:
            if run.at_end:
                raise StopIteration
            if run.loop.works and self._worst is None:
                self._look_at_data()
            kind = pace.next_batch(run)
            if run.at_end:
                self._end_for_trainer()
            with loaders.fetching():
                return self._fetch(kind)
        except StopIteration:
            pace.exhaust(run)
            self._ordinary = self._small = None
            raise

    def __getattr__(self, name: str) -> object:
        return getattr(self._ordinary_batches(), name)

    def __del__(self) -> None:
        self._run.was_exhausted |= self._is_counted_by_trainer
        self._loaders.pace.close(self._run)

    def _look_at_data(self) -> None:
        run = self._run
        self._worst = self._loaders.worst_batches(self._loader, run.loop)
        scan, size = self._feed.scan, run.loop.batch_size
        if self._is_stream and scan and scan.length and size:
            run.length = run.levels.length = max(run.index + 2, -(-scan.length // size))

    def _end_for_trainer(self) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        self._is_counted_by_trainer = any(frame.f_code.co_filename.endswith("fetchers.py") for frame in frames)
        if self._run.index + 1 != self._run.length and self._run.loop.trains:
            self._loaders.before_next_pass.append(end_epoch_with_next_batch(frames))

    def _fetch(self, kind: int) -> object:
        if kind == SMALL:
            if self._small is None:
                self._small = self._loaders.original(self._feed.small_batches(self._loader))
            return next(self._small)
        if kind >= 0 and self._worst:
            return self._worst[kind % len(self._worst)]()
        if size := self._short_size_to_serve():
            self._run.loop.has_had_short_batch = True
            self._loaders.for_life.enter_context(tuning_anew(self._loaders.recorder.recording))
        if size := size or self._short_size_beside_pile():
            return next(self._loaders.original(self._feed.short_batches(self._loader, size)))
        batch = next(self._ordinary_batches())
        self._loaders.queues.see(self._run.loop.name, self._loader, batch, self._run.loop.batch_size)
        training = (loop.current for loop in self._loaders.pace.loops.values() if loop.trains and not loop.is_range)
        self._loaders.queues.fill_together |= any(
            run and run is not self._run and run.is_open and not run.at_end for run in training
        )
        return batch

    def _short_size_to_serve(self) -> int:
        """Once, at the end of a pass that is cut, since a compiled model is compiled and tuned anew for it."""
        run = self._run
        is_due = run.at_end and run.index + 1 != run.length and not run.loop.has_had_short_batch
        return self._feed.last_batch_size(self._loader) if is_due and self._loaders.validates_compiled() else 0

    def _short_size_beside_pile(self) -> int:
        """Worst batches take the place of others, so the loader does not get to its last, which meets all the pile."""
        run = self._run
        is_due = run.index + 1 == run.length and run.loop.name in self._loaders.pace.route.piles
        is_missed = is_due and self._loaders.validates and any(kind != ORDINARY for kind in run.kinds)
        return self._feed.last_batch_size(self._loader) if is_missed else 0

    def _ordinary_batches(self) -> Iterator[object]:
        if self._ordinary is None:
            self._ordinary = self._loaders.original(self._loader)
        return self._ordinary

"""Stand between the program and its DataLoaders. Their lengths stay true, so that schedules hold."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from batchfit._compat.lightning import end_epoch_with_next_batch
from batchfit._compat.training import makes_own_iterators
from batchfit.core.settings import AUTOMATIC_SCAN_SECONDS
from batchfit.data import batches
from batchfit.data.loaders import altered, describe_loader, length_of, repeats_for_ever
from batchfit.data.one_shot import batches_of
from batchfit.data.scan import Scan
from batchfit.programs.inside.feed import Feed, batch_size_of
from batchfit.programs.inside.frames import outer_frames
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.rereading import are_shards
from batchfit.programs.inside.steering import Steering
from batchfit.programs.inside.surveys import Surveyed, Surveys, origin_of
from batchfit.programs.records import Order
from batchfit.programs.source_lines import never_returns
from batchfit.recording.loops import ORDINARY, SMALL, SMALL_SIZE, Loop, Pass
from batchfit.report.text import place
from batchfit.trial.host_queues import note_queue
from batchfit.trial.kernel_tuning import tuning_anew

_WATCHED_TURNS = 24  # of a pass; a program that still has half of their batches keeps them
_LEAST_SHARDS = 3  # loaders that one line opens only once; fewer are stages


class Loaders:
    """From ``install`` on, ``iter(loader)`` gives a ``ServedPass``. Each line that goes through a loader is a loop."""

    def __init__(self, order: Order, steering: Steering, tracer: LineTracer, say_busy: Callable[[], None]) -> None:
        self.feeds: dict[str, Feed] = {}
        self.scans = dict(order.learned.scans)
        self.descriptions: dict[str, str] = {}
        self.keeps_last_batch: dict[str, bool] = {}
        self.read_elsewhere: set[str] = set()
        self.steering = steering
        self.recorder = steering.recorder
        self.surveys = Surveys(steering.recording, order.settings.scan_seconds or AUTOMATIC_SCAN_SECONDS, self.scanning)
        self.for_life = contextlib.ExitStack()
        self.before_next_pass: list[Callable[[], None]] = []
        self._order = order
        self._loops = steering.recording.course.loops
        self._tracer = tracer
        self._say_busy = say_busy
        self._datasets: dict[str, Callable[[], object]] = {}
        self._latest_loaders: dict[str, Callable[[], object]] = {}
        self._thread = threading.get_ident()
        self._originals: dict[type, Callable[[DataLoader], Iterator[object]]] = {}

    def install(self) -> None:
        """Also for subclasses that make their own iterators, as torchdata's does. Others come through the base's."""

        def adopt(kind: type[DataLoader]) -> None:
            if "__iter__" in vars(kind) and makes_own_iterators(kind):
                self._stand_in_for(kind)
            for subclass in kind.__subclasses__():
                adopt(subclass)

        def init_subclass(kind: type[DataLoader], /, **named: object) -> None:
            super(DataLoader, kind).__init_subclass__(**named)
            adopt(kind)

        adopt(DataLoader)
        DataLoader.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]

    def original(self, loader: DataLoader) -> Iterator[object]:
        return next(self._originals[kind] for kind in type(loader).__mro__ if kind in self._originals)(loader)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """What a dataset does is no step of the program, and the workers that it forks are no ranks."""
        self.recorder.is_paused = True
        try:
            with self._tracer.stopped():
                yield
        finally:
            self.recorder.is_paused = False

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        """Its time is not the trial's."""
        self._say_busy()
        with self.fetching():
            yield
        self.steering.clock.pause()

    def watching_counts(self, run: Pass, loader: DataLoader) -> contextlib.AbstractContextManager[None]:
        """While a batch is fetched. Workers count in their own copies, and a stream's counts are mostly positions."""
        foresight = self.steering.foresight
        may_count = foresight.counts_in_data or run.loop.turns <= 1
        if not may_count or loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return contextlib.nullcontext()
        return self._tracer.only_updates(foresight.see_update_in_data)

    def worst_batches(self, loader: DataLoader, loop: Loop) -> list[Callable[[], object]]:
        feed = self.feeds[loop.name]
        feed.epochs = self._epochs_of(loop)
        feed.trains = loop.trains
        feed.pass_number = loop.real_pass_number
        top_before = feed.top_weight
        with self.scanning() if feed.is_scan_likely else self.fetching():
            worst = feed.worst_batches(loader)
        if feed.top_weight > top_before > 0 and isinstance(loader.dataset, IterableDataset):  # as no small batch shows
            loop.prove()
        self.steering.set_worst_count(loop, len(worst))
        return worst

    def own_feed(self, loop: Loop, loader: DataLoader) -> Feed:
        """For data that the loop reads with no loader."""
        return self._feed(f"{loop.name} ({describe_loader(loader)})")

    def new_scan(self, loop: Loop, feed: Feed, loader: DataLoader) -> Scan | None:
        """Of such data. None if it failed, or the time for the loop's later data is spent."""
        before = feed.scan
        feed.pass_number = loop.real_pass_number if before else 0
        with self.scanning():
            feed.worst_batches(loader)
        if feed.error or (feed.scan and len(feed.scan.weights)):
            self.feeds.setdefault(loop.name, feed)
        return None if feed.scan is before else feed.scan

    def has_unread_shards(self, loop: Loop) -> bool:
        """After the last pass. Shards that differ in length are loops of their own, on one line."""
        feed = self.feeds.get(loop.name)
        if self.surveys.has_unread_shards(loop) or (feed and feed.has_unread_shards(loop)):
            return True
        beside = [one for one in self._loops.values() if one.where == loop.where and one.is_over_data_loader]
        lone = [one for one in beside if one.trains and len(one.passes) == 1]
        if len(lone) < _LEAST_SHARDS or loop is not lone[0]:
            return False
        has_skipped = any(one.skipped_passes or one.has_unopened_passes for one in lone)
        return has_skipped and are_shards(self.feeds[one.name].top_weight for one in lone)

    def _feed(self, name: str) -> Feed:
        return Feed(name, self.scans, self._order.settings.scan_seconds, self.steering.recording.request.size)

    def _epochs_of(self, loop: Loop) -> int | None:
        """Where the loops around it all have a length, and count its passes rather than its batches."""
        around = [outer.open_pass for outer in self._loops.values() if loop in outer.inner and outer.open_pass]
        return math.prod(run.length or 0 for run in around) or None if around and not loop.driver else None

    def _stand_in_for(self, kind: type[DataLoader]) -> None:
        original = self._originals[kind] = kind.__iter__

        def iterate(loader: DataLoader) -> Iterator[object]:
            if self.recorder.is_paused or self.recorder.is_in_model:
                return original(loader)
            if kind is DataLoader and type(loader).__iter__ is not iterate and repeats_for_ever(loader.batch_sampler):
                if type(loader) not in self._originals:
                    self._stand_in_for(type(loader))  # whose own ``__iter__`` makes the epochs
                return original(loader)
            if threading.get_ident() != self._thread:
                self.read_elsewhere.add(f"the {type(loader.dataset).__name__} loader")
                return original(loader)
            return ServedPass(loader, self._loop_of(loader), self)

        kind.__iter__ = iterate  # type: ignore[assignment]

    def _loop_of(self, loader: DataLoader) -> Loop:
        caller = next((frame for frame in outer_frames() if self.steering.is_users(frame.f_code)), None)
        dataset = loader.dataset
        where = place(caller.f_code.co_filename, caller.f_lineno) if caller else f"the {type(dataset).__name__} loader"
        name = f"{where} ({describe_loader(loader)})"
        # Where ``next`` is called in a loop over steps, one line starts the loader and another starts it again.
        driven = (one for one, held in self._latest_loaders.items() if held() is loader and self._loops[one].driver)
        name = next(driven, name)
        # A dataset that has replaced another goes on with its loop. One beside it has its own.
        while (other := self._datasets.get(name, lambda: None)()) is not None and other is not dataset:
            name += "+"
        is_same_data = other is dataset or self._latest_loaders.get(name, lambda: None)() is loader
        del other
        with contextlib.suppress(TypeError):  # a list
            self._datasets[name] = weakref.ref(dataset)
        self._latest_loaders[name] = weakref.ref(loader)
        if name not in self._loops:
            known = self._order.learned
            can_lighten = loader.batch_sampler is not None and not known.compiles and name not in known.never_lightened
            self._loops[name] = Loop(name, where, is_range=False, can_lighten=can_lighten)
            self.feeds[name] = self._feed(name)
        self._loops[name].repeats_data = is_same_data and not self.feeds[name].is_other_stream(loader)
        self._loops[name].batch_size = batch_size_of(loader)
        self.descriptions[name] = describe_loader(loader)
        self.keeps_last_batch[name] = not getattr(loader.batch_sampler, "drop_last", True)
        return self._loops[name]


class ServedPass:
    """What ``iter(loader)`` gives the program."""

    def __init__(self, loader: DataLoader, loop: Loop, loaders: Loaders) -> None:
        while loaders.before_next_pass and loop.trains:
            loaders.before_next_pass.pop()()
        self._loader = loader
        self._loaders = loaders
        self._feed = loaders.feeds[loop.name]
        self._recording = loaders.steering.recording
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._ready_made: Surveyed | None = None
        length = None if self._is_stream else length_of(loader)
        if loader.batch_sampler is None:
            self._ready_made = loaders.surveys.begin_pass(loop, origin_of([loader.dataset]))
            length = length or self._ready_made.length
        self._run = loaders.steering.begin(loop, length)
        self._worst: list[Callable[[], object]] | None = None
        self._ordinary: Iterator[object] | None = None
        self._small: Iterator[object] | None = None
        self._is_counted_by_trainer = False
        self._handed_over: list[weakref.ref[torch.Tensor]] = []

    def __iter__(self) -> ServedPass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> object:
        run = self._run
        loaders = self._loaders
        steering = self._loaders.steering
        if not loaders.is_own_thread():
            loaders.read_elsewhere.add(run.loop.where)
            return next(self._ordinary_batches())
        if not run.is_open:
            raise StopIteration
        try:
            if steering.book.pass_idly(run):
                with loaders.fetching():
                    return next(self._ordinary_batches())
            steering.arrive(run)
            if run.at_end:
                raise StopIteration
            if self._ready_made:
                self._look_at_batches(self._ready_made)
            elif run.loop.works and (self._worst is None or self._may_trim_padding()):
                self._look_at_data()
            kind = steering.choose_batch(run)
            if run.at_end:
                self._end_for_trainer()
            with loaders.fetching(), loaders.watching_counts(run, self._loader):
                batch = self._fetch(kind)
            steering.hand_over(run, self._feed.weight_of(batch))
            if self._recording.request.scouts:
                self._see_what_is_kept(batch)
            return batch
        except StopIteration:
            steering.book.exhaust(run)
            self._ordinary = self._small = None
            raise

    def __getattr__(self, name: str) -> object:
        return getattr(self._ordinary_batches(), name)

    def __del__(self) -> None:
        self._run.was_exhausted |= self._is_counted_by_trainer
        self._loaders.steering.book.close(self._run)

    def _see_what_is_kept(self, batch: object) -> None:
        """``itertools.cycle`` and replay buffers use a batch again, and a small one would then pass for a full one."""
        loop = self._run.loop
        if not loop.trains or self._run.levels.turns > _WATCHED_TURNS + 2 * loop.lag:
            return
        if (largest := max(batches.tensors(batch), key=torch.Tensor.numel, default=None)) is not None:
            self._handed_over.append(weakref.ref(largest))
        alive = {id(tensor) for held in self._handed_over if (tensor := held()) is not None}
        loop.keeps_batches |= len(alive) > _WATCHED_TURNS // 2 + loop.lag

    def _may_trim_padding(self) -> bool:
        costs = self._run.loop.costs.get(False)
        if not (self._recording.request.scouts and costs and costs.takes_many_levels):
            return False
        with self._loaders.fetching():
            return self._feed.look_past_padding(self._loader)

    def _look_at_data(self) -> None:
        run = self._run
        self._worst = self._loaders.worst_batches(self._loader, run.loop)
        self._small = None
        scan = self._feed.scan
        size = run.loop.batch_size
        if self._is_stream and scan and scan.length and size:
            run.length = run.levels.length = max(run.index + 2, -(-scan.length // size))

    def _look_at_batches(self, found: Surveyed) -> None:
        run = self._run
        surveys = self._loaders.surveys
        if surveys.is_due(run) and not self._feed.error:
            code = getattr(getattr(type(self._loader.dataset), "__iter__", None), "__code__", None)
            is_endless = self._is_stream and code is not None and never_returns(code)
            with self._loaders.fetching(), self._feed.reading(self._loader) as plain:
                count = surveys.read(run, _batches_anew(plain), is_endless)
                if count and self._is_stream:
                    surveys.set_length(run, max(run.index + 2, count))
        self._worst = [kept.served for kept in found.worst]

    def _end_for_trainer(self) -> None:
        frames = outer_frames()
        self._is_counted_by_trainer = any(frame.f_code.co_filename.endswith("fetchers.py") for frame in frames)
        if self._run.loop.trains and self._run.levels.turns != self._run.length:
            self._loaders.before_next_pass.append(end_epoch_with_next_batch(frames))

    def _fetch(self, kind: int) -> object:
        if kind == SMALL and self._worst and self._needs_equal_batches():
            return self._worst[0]()
        if kind == SMALL:
            if self._small is None:
                self._small = self._loaders.original(self._feed.small_batches(self._loader))
            return next(self._small)
        if kind >= 0 and self._worst:
            if self._is_whole_beside_pile():  # so that sorted data still ends with its heaviest
                next(self._ordinary_batches(), None)
            return self._worst[kind % len(self._worst)]()
        if size := self._short_size_to_serve():
            self._run.loop.has_had_short_batch = True
            self._loaders.for_life.enter_context(tuning_anew(self._recording))
        if size := size or self._short_size_beside_pile():
            return next(self._loaders.original(self._feed.short_batches(self._loader, size)))
        batch = next(self._ordinary_batches())
        note_queue(self._recording, self._run.loop.name, self._loader, batch, self._run.loop.batch_size)
        training = [
            loop.open_pass for loop in self._recording.course.loops.values() if loop.trains and not loop.is_range
        ]
        if any(run and run is not self._run and not run.at_end for run in training):
            self._recording.notes.evaluates_mid_epoch = True
        return batch

    def _needs_equal_batches(self) -> bool:
        """A stream's own small batches vary, and would hide what the loop's draws cost."""
        run = self._run
        is_tiny = (run.loop.batch_size or 0) <= SMALL_SIZE
        return bool(self._is_stream and is_tiny and run.length and run.loop.generators)

    def _short_size_to_serve(self) -> int:
        """Once, at the end of a pass that is cut, since a compiled model is compiled and tuned anew for it."""
        run = self._run
        is_due = run.at_end and run.index + 1 != run.length and not run.loop.has_had_short_batch
        validates_compiled = self._recording.request.validation and self._recording.earlier.compiles
        return self._feed.last_batch_size(self._loader) if is_due and validates_compiled else 0

    def _short_size_beside_pile(self) -> int:
        """After small batches, the loader does not get to its last, which meets all the pile."""
        run = self._run
        is_due = run.index + 1 == run.length and run.loop.name in self._recording.course.piles
        is_missed = is_due and self._recording.request.validation and any(kind != ORDINARY for kind in run.kinds)
        return self._feed.last_batch_size(self._loader) if is_missed and not self._is_whole_beside_pile() else 0

    def _is_whole_beside_pile(self) -> bool:
        is_piling = self._run.loop.name in self._recording.course.piles
        return is_piling and self._recording.request.validation and self._run.levels.is_whole

    def _ordinary_batches(self) -> Iterator[object]:
        if self._ordinary is None:
            self._ordinary = self._loaders.original(self._loader)
        return self._ordinary


def _batches_anew(loader: DataLoader) -> Iterator[object]:
    """No worker starts unless one is read."""
    yield from batches_of(altered(loader, persistent_workers=False))

"""What a loop takes one batch from with ``next`` in each turn is served as a loader is."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from batchfit.programs.inside.batch_streams import BatchStreams, is_users_loader, origin_of_source
from batchfit.programs.inside.frames import Place
from batchfit.programs.inside.iterator_parts import generator_in, is_endless
from batchfit.programs.inside.listed_data import ListedData
from batchfit.programs.inside.steering import Steering
from batchfit.programs.source_lines import Source
from batchfit.report.text import place

_OWN_REFERENCES = 2  # the proxy's, and the argument of ``getrefcount``


@dataclass
class _Use:
    first_work: int
    origin: object
    has_no_end: bool
    first_takes: int = 0  # until a model ran
    reads_found_samples: bool = False
    served: Iterator[object] | None = None
    unconfirmed_loop: str = ""  # it gets one only if it gives batches, and not a schedule's numbers, say


class _Proxy:
    """For an iterator that takes no weak reference."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items = items

    def __iter__(self) -> _Proxy:
        return self

    def __next__(self) -> object:
        return next(self._items)

    @property
    def is_in_use(self) -> bool:
        return sys.getrefcount(self._items) > _OWN_REFERENCES


class NextCalls:
    def __init__(
        self, steering: Steering, streams: BatchStreams, listed: ListedData, put_back: list[Callable[[], object]]
    ) -> None:
        self._listed = listed
        self._steering = steering
        self._recording = steering.recording
        self._streams = streams
        self._put_back = put_back
        self._uses: MutableMapping[object, _Use] = weakref.WeakKeyDictionary()
        self._taking_samples: set[str] = set()  # lines; those cannot be chosen, and are too many to watch
        self._proxies: dict[int, _Proxy] = {}
        self._by_loop: MutableMapping[str, object] = weakref.WeakValueDictionary()

    def see_line(self, frame: FrameType, source: Source, line: int) -> None:
        home = Place(frame.f_globals, "next", is_item=True)
        where = place(source.file, line)
        if not self._steering.may_steer or where in self._taking_samples or home.peek() is not next:
            return

        def take(iterator: Any, *default: object) -> object:
            if inspect.isgenerator(iterator) or _is_users_iterator(iterator):
                iterator = self._stand_in(iterator, iterator, where)
            elif id(iterator) in self._proxies or generator_in(iterator):
                iterator = self._stand_in(self._proxy_of(iterator), iterator, where)
            return next(iterator, *default)

        self._put_back.append(home.shadow(take))

    def _proxy_of(self, wrapper: Iterator[object]) -> _Proxy:
        """Those that the program has let go of are dropped, and with them the data that they hold."""
        if id(wrapper) not in self._proxies:
            self._proxies = {key: proxy for key, proxy in self._proxies.items() if proxy.is_in_use}
            self._proxies[id(wrapper)] = _Proxy(wrapper)
        return self._proxies[id(wrapper)]

    def _stand_in(self, source: Iterator[object], original: object, line: str) -> Iterator[object]:
        if source not in self._uses:
            self._uses[source] = _Use(self._recording.work, origin_of_source(original), is_endless(original))
        use = self._uses[source]
        if use.served:
            if use.unconfirmed_loop in self._recording.course.loops:
                use.unconfirmed_loop = ""
                self._listed.note_served(original)
            return use.served
        if self._recording.work == use.first_work:  # it may be no data, as in ``next(model.parameters())``
            use.first_takes += 1
            return source
        loops = [run.loop for run in self._recording.course.open_passes() if run.loop.works]
        if not loops:
            return source
        # Lists that it reads from have been found by now, and tell more than its batches would.
        if any(loop.is_range and loop.worst_count for loop in loops):
            use.reads_found_samples = use.reads_found_samples or self._listed.is_laid_out_for(original)
            if use.reads_found_samples:
                return source
        if use.first_takes > 1:
            self._taking_samples.add(line)
            return source
        where = f"{line} (next)"  # a loop can be on that line too
        while where in self._by_loop:  # one that has replaced another goes on with its loop
            where += "+"
        self._by_loop[where] = source
        use.served = self._streams.serve(source, where, use.origin, use.has_no_end)
        use.unconfirmed_loop = where
        return use.served


def _is_users_iterator(value: object) -> bool:
    return is_users_loader(value) and isinstance(value, Hashable) and hasattr(value, "__weakref__")

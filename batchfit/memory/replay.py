"""The one driver of replays. The other files here only put events together."""

import contextlib
from collections.abc import Callable, Container, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from batchfit.core import host
from batchfit.core.forks import results_in_order
from batchfit.memory.allocator import USUAL_RULES, AllocatorRules, CachingAllocator
from batchfit.memory.events import Event

MOST_REQUESTS = 4_000_000  # for one question; counted rather than timed, so that a busy machine gets the same answer
_SPARE_REQUESTS = 200_000  # for one size, within which it gets spare runs too
LESS_ROOM = 0.015  # about what a trace misjudges of the cache that a real run has
_CALM_RUNS = 3  # enough, if the allocator never ran short in them
_ROOMY_SHARE = 0.75  # one is, if its cache took no more of the room; other orders take up to 0.2 more
_REQUESTS_FOR_A_FORK = 40_000  # which take a few times as long as forking does
_MOST_PROCESSES = 8


@dataclass
class Runs:
    """Ways that the real run could go."""

    events: Callable[[int, int], Iterable[Event]]  # by size and seed
    seeds: list[int]  # one that has failed moves to the front, as it is the likeliest to end the next size too
    least: int = 1  # that are replayed however long they take
    less_room: float = 0.0  # two runs of three get this much less, or twice it: no size may last by one lucky packing
    forms: int = 1  # seeds in a row that differ in the loop's form alone, and so get the same room
    unlucky: Container[int] = ()  # these keep their room, as both kinds of bad luck at once are too rare to size for
    may_stop_if_calm: bool = False
    are_unlike: bool = False  # as the shifts of a fixed order are; then only a roomy run speaks for the others
    # Of the seeds, for traces of few blocks. Those are quick, and it is there that one pinned segment ends a run.
    spare: int = 0

    @property
    def owed(self) -> int:
        return len(self.seeds) - self.spare

    def share_of_room(self, seed: int) -> float:
        return 1.0 if seed in self.unlucky else 1 - self.less_room * (seed // self.forms % 3)


class _Served(NamedTuple):
    fits: bool
    requests: int
    retries: int
    peak_share: float  # of its room


class Replayer:
    """Serves events on the allocator's model, and counts the work. Each question gets a new one."""

    def __init__(self, rules: AllocatorRules = USUAL_RULES) -> None:
        self._rules = rules
        self.requests = 0

    @property
    def is_spent(self) -> bool:
        return self.requests > MOST_REQUESTS

    def serve(self, events: Iterable[Event], capacity_bytes: int) -> CachingAllocator | None:
        """The allocator after it has served them; None if it ran out of memory."""
        allocator = CachingAllocator(capacity_bytes, self._rules)
        fits = allocator.run(events)
        self.requests += allocator.requests
        return allocator if fits else None

    def survive(self, runs: Runs, size: int, room_bytes: int) -> int | None:
        """How many of the runs were replayed, or need not be. None as soon as one runs out of memory."""
        retries = 0
        spare_until = self.requests + _SPARE_REQUESTS
        with contextlib.closing(self._served(runs, size, room_bytes)) as results:
            for done in range(len(runs.seeds)):
                if done >= runs.owed and self.requests > spare_until:
                    break
                if done >= runs.least and self.is_spent:
                    return done
                served = next(results)
                self.requests += served.requests
                if not served.fits:
                    runs.seeds.insert(0, runs.seeds.pop(done))
                    return None
                retries += served.retries
                is_roomy = done == 0 and served.peak_share <= _ROOMY_SHARE
                is_enough = is_roomy or (done + 1 >= _CALM_RUNS and not runs.are_unlike)
                if runs.may_stop_if_calm and is_enough and not retries:
                    break
        return runs.owed

    def _served(self, runs: Runs, size: int, room_bytes: int) -> Generator[_Served, None, None]:
        """The first run mostly ends a size that fails, and shows whether the others are worth more cores."""

        def serve(seed: int) -> _Served:
            room = int(room_bytes * runs.share_of_room(seed))
            allocator = CachingAllocator(room, self._rules)
            fits = allocator.run(runs.events(size, seed))
            return _Served(fits, allocator.requests, allocator.retries, allocator.peak_bytes / max(1, room))

        first = serve(runs.seeds[0])
        yield first
        worthwhile = first.requests * (runs.owed - 1) // _REQUESTS_FOR_A_FORK
        processes = max(1, min(worthwhile, host.cores_for_forks(), _MOST_PROCESSES))
        yield from results_in_order(serve, runs.seeds[1:], processes)

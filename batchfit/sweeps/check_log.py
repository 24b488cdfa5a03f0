"""The configurations checked so far: run them side by side, within the budget, and never twice."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from batchfit.core.schema import config_key
from batchfit.core.sweep_records import Checked, Verdict
from batchfit.report.text import first_line
from batchfit.runners.isolated_call import ProcessDiedError
from batchfit.sweeps.analysis import Entry
from batchfit.sweeps.check import Checker
from batchfit.sweeps.executors import Executor
from batchfit.sweeps.space import Point, SweepSpace

Value = TypeVar("Value")


@dataclass
class CheckLog:
    space: SweepSpace
    checker: Checker
    executor: Executor
    most: int
    on_checked: Callable[[Checked], None]
    earlier: Sequence[Checked] = ()  # from an interrupted check
    entries: dict[str, Entry] = field(default_factory=dict)

    @property
    def remaining(self) -> int:
        return self.most - len(self.entries)

    @property
    def valid(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry[1].verdict is not Verdict.INVALID]

    def check(self, requests: Sequence[Sequence[Point]], role: str, keep: int = 0) -> list[Entry]:
        """Each request is a point, then the neighbours to try if it is invalid. Returns the valid entries found.

        ``keep`` is how much of the budget to leave. What is checked does not depend on how many run at once.
        """
        found: list[Entry] = []
        pending = list(requests)
        while pending and (room := self.remaining - keep) > 0:
            # A request with neighbours may add two entries.
            count = max(1, room // 2) if any(request[1:] for request in pending) else room
            wave, pending = [request if room > 1 else request[:1] for request in pending[:count]], pending[count:]
            for answers in self._run(wave, role):
                for point, checked in answers:
                    self.entries.setdefault(self._key(point), (point, checked))
                found += [entry for entry in answers if entry[1].verdict is not Verdict.INVALID]
        return found

    def side_by_side(self, calls: Sequence[Callable[[], Value]], on_done: Callable[[Value], None]) -> list[Value]:
        with ThreadPoolExecutor(self.executor.width) as pool:
            futures = [pool.submit(call) for call in calls]
            unseen = set(futures)
            try:
                for future in as_completed(futures):
                    unseen.remove(future)
                    on_done(future.result())
            except BaseException:
                self.executor.cancel()
                pool.shutdown(cancel_futures=True)
                for future in futures:  # others may have finished meanwhile
                    if future in unseen and not future.cancelled() and not future.exception():
                        on_done(future.result())
                raise
        return [future.result() for future in futures]

    def _run(self, wave: list[Sequence[Point]], role: str) -> list[list[Entry]]:
        known = {config_key(checked.config): checked for checked in self.earlier}
        known |= {key: checked for key, (_, checked) in self.entries.items()}

        def answer(request: Sequence[Point]) -> list[Entry]:
            seen = [(point, known[key]) for point in request if (key := self._key(point)) in known]
            if seen and seen[0][0] is request[0]:
                valid = [entry for entry in seen if entry[1].verdict is not Verdict.INVALID]
                if valid or not request[1:]:
                    return seen[:1] + [entry for entry in valid[:1] if entry is not seen[0]]
            configs = [self.space.config(point) for point in request]
            try:
                answers = self.executor.call(self.checker.first_valid, configs)
            except ProcessDiedError as error:
                verdict = Verdict.DOES_NOT_FIT if error.ran_out_of_memory else Verdict.INVALID
                answers = [(0, Checked(configs[0], verdict, message=first_line(str(error))))]
            return [(request[at], replace(checked, role="neighbour" if at else role)) for at, checked in answers]

        def report(answers: list[Entry]) -> None:
            for point, checked in answers:
                if self._key(point) not in known:
                    self.on_checked(checked)

        return self.side_by_side([partial(answer, request) for request in wave], report)

    def _key(self, point: Point) -> str:
        return config_key(self.space.config(point))

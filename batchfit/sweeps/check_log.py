"""The configurations checked so far: run them side by side, within the budget, and never twice."""

import itertools
import threading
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
from batchfit.sweeps.check import Answer, Checker
from batchfit.sweeps.executors import Executor
from batchfit.sweeps.sources import Digests, add_digests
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
    sources: Digests = field(default_factory=dict)  # of the user's code that the checks ran
    entries: dict[str, Entry] = field(default_factory=dict)
    bad_inputs: set[str] = field(default_factory=set)  # the keys of entries that failed on what the factory returned
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def remaining(self) -> int:
        return self.most - len(self.entries)

    @property
    def valid(self) -> list[Entry]:
        """Those that the factory did not refuse."""
        return [entry for entry in self.entries.values() if entry[1].verdict is not Verdict.INVALID]

    @property
    def measured(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry[1].is_measured]

    def check(self, requests: Sequence[Sequence[Point]], role: str, keep: int = 0) -> list[Entry]:
        """Each request is a point, then the neighbours to try if it is refused. Returns the entries measured.

        ``keep`` is how much of the budget to leave. What is checked does not depend on how many run at once.
        """
        found: list[Entry] = []
        pending = list(requests)
        while pending and (room := self.remaining - keep) > 0:
            # A request with neighbours may add two entries.
            count = max(1, room // 2) if any(request[1:] for request in pending) else room
            wave = [request if room > 1 else request[:1] for request in pending[:count]]
            pending = pending[count:]
            for answers in self._run(wave, role):
                for point, checked in answers:
                    self.entries.setdefault(self._key(point), (point, checked))
                found += [entry for entry in answers if entry[1].is_measured]
        return found

    def check_first_accepted(self, points: Sequence[Point], role: str) -> Entry | None:
        """For points that stand in for each other. Those that are refused are not listed, and cost no budget."""
        known = self._known()
        open_points = [p for p in points if (c := known.get(self._key(p))) is None or c.verdict is not Verdict.INVALID]
        unknown = list(itertools.takewhile(lambda point: self._key(point) not in known, open_points))
        answers = self.side_by_side([partial(self._answers, unknown)], lambda _: None)[0] if unknown else []
        if answers and answers[-1].checked.verdict is not Verdict.INVALID:
            point = unknown[answers[-1].position]
            checked = replace(answers[-1].checked, role=role)
            self.on_checked(checked)
        elif open_points[len(unknown) :]:
            point = open_points[len(unknown)]
            checked = known[self._key(point)]
        else:
            return None
        return self.entries.setdefault(self._key(point), (point, checked))

    def mark_failed(self, checked: Checked, message: str) -> None:
        point, _ = self.entries[key := config_key(checked.config)]
        self.entries[key] = point, replace(checked, verdict=Verdict.FAILED, message=message)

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
        known = self._known()

        def answer(request: Sequence[Point]) -> list[Entry]:
            seen = [(point, known[key]) for point in request if (key := self._key(point)) in known]
            if seen and seen[0][0] is request[0]:
                valid = [entry for entry in seen if entry[1].verdict is not Verdict.INVALID]
                if valid or not request[1:]:
                    return seen[:1] + [entry for entry in valid[:1] if entry is not seen[0]]
            first, *later = self._answers(request)
            entries = [(request[0], replace(first.checked, role=role))]
            if later and later[-1].checked.verdict is not Verdict.INVALID:
                entries.append((request[later[-1].position], replace(later[-1].checked, role="neighbour")))
            return entries

        def report(answers: list[Entry]) -> None:
            for point, checked in answers:
                if self._key(point) not in known:
                    self.on_checked(checked)

        return self.side_by_side([partial(answer, request) for request in wave], report)

    def _answers(self, points: Sequence[Point]) -> list[Answer]:
        configs = [self.space.config(point) for point in points]
        try:
            answers = self.executor.call(self.checker.first_accepted, configs)
        except ProcessDiedError as error:
            if half := len(points) // 2:  # the process cannot say which of them it was building
                answers = self._answers(points[:half])
                if answers[-1].checked.verdict is not Verdict.INVALID:
                    return answers
                return answers + [replace(a, position=a.position + half) for a in self._answers(points[half:])]
            verdict = Verdict.DOES_NOT_FIT if error.ran_out_of_memory else Verdict.FAILED
            return [Answer(0, Checked(configs[0], verdict, message=first_line(str(error))))]
        with self._lock:
            add_digests(self.sources, answers[-1].sources)
            self.bad_inputs |= {config_key(answer.checked.config) for answer in answers if answer.is_bad_input}
        return answers

    def _known(self) -> dict[str, Checked]:
        earlier = {config_key(checked.config): checked for checked in self.earlier}
        return earlier | {key: checked for key, (_, checked) in self.entries.items()}

    def _key(self, point: Point) -> str:
        return config_key(self.space.config(point))

"""How fast the CPU is at this moment. On a shared or throttled machine that changes more than sizes differ."""

import statistics
import time
from collections.abc import Callable

import torch

_SECONDS = 0.02  # for each kind of work


class Gauge:
    def __init__(self) -> None:
        self._matrices = torch.zeros(2, 256, 256, dtype=torch.float32, device="cpu")
        self._rows = torch.zeros(2, 1 << 20, dtype=torch.float32, device="cpu")

    def read(self) -> float:
        """In no unit: one kind of work is bound by arithmetic, and the other by the caches."""
        matrix, product = self._matrices
        row, powers = self._rows
        works = (lambda: torch.mm(matrix, matrix, out=product), lambda: torch.exp(row, out=powers))
        return statistics.geometric_mean(map(_calls_a_second, works))


def _calls_a_second(work: Callable[[], object]) -> float:
    work()  # what the last step left in the caches depends on its size
    calls = 0
    started = time.perf_counter()
    while (spent := time.perf_counter() - started) < _SECONDS or not calls:
        work()
        calls += 1
    return calls / spent

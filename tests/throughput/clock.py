"""A clock for the stopwatch that only the workload moves, so that every speed is exact and no test waits."""

from types import SimpleNamespace

from batchfit.trial import stopwatch

_now = [0.0]


def spend(seconds):
    stopwatch.time = SimpleNamespace(perf_counter=lambda: _now[0])
    _now[0] += seconds


def work_on(samples):
    spend(step_seconds(samples))


def step_seconds(samples):
    """Fastest at 16, where it does 50 samples a second. Above that a sample costs three times as much."""
    return 0.16 + samples * (0.01 if samples <= 16 else 0.03)

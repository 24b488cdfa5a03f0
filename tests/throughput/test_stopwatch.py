import pytest

from batchfit.recording.stretches import Stretches
from batchfit.search.fastest import timing_of
from batchfit.trial.stopwatch import Stopwatch
from batchfit.verdict.speed import timed_of
from tests.throughput.clock import spend


class Device:
    """Works through its queue while the host does other things, as a GPU does."""

    runs_ahead, is_lazy = True, False

    def __init__(self):
        self.queued_seconds = 0.0

    def host_spends(self, seconds):
        spend(seconds)
        self.queued_seconds = max(0.0, self.queued_seconds - seconds)

    def speed_gauge(self):
        return None

    def finish_step(self):
        self.host_spends(self.queued_seconds)


def timing(device_seconds, loader_seconds=0.0, after_launch=lambda stopwatch, step: None):
    spend(0)
    device, step = Device(), 0
    stopwatch = Stopwatch(device, recorded := Stretches())
    while not stopwatch.is_done:
        with stopwatch.fetching():
            device.host_spends(loader_seconds)
        device.queued_seconds += device_seconds
        after_launch(stopwatch, step := step + 1)
        stopwatch.end_step(10)
    return timing_of(10, [timed_of(recorded)])


def test_work_that_is_still_queued_counts():
    assert timing(0.01).samples_per_second == pytest.approx(1000)


def test_a_loader_that_works_while_the_device_does_costs_little():
    found = timing(0.01, loader_seconds=0.008)
    assert found.samples_per_second == pytest.approx(1000, rel=0.03)
    assert found.loader_share < 0.03


def test_a_loader_that_keeps_the_device_waiting_sets_the_pace():
    found = timing(0.002, loader_seconds=0.01)
    assert found.samples_per_second == pytest.approx(1000, rel=0.03)
    assert found.is_loader_bound and found.loader_share == pytest.approx(0.8, abs=0.01)


def test_the_first_step_and_steps_that_compile_are_left_out():
    def compiling(stopwatch, step):
        spend(30 * (step <= 8))
        if 1 < step <= 8:
            stopwatch.on_compilation()

    assert timing(0.5, after_launch=compiling).samples_per_second == pytest.approx(20)

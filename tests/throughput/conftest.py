import time

import pytest


@pytest.fixture(autouse=True)
def _real_clock_afterwards(monkeypatch, in_tmp_path, short_trials_only):
    """The tests' own clock counts as they run, which would have every search followed."""
    monkeypatch.setattr("batchfit.trial.stopwatch.time", time)

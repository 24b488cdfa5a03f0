import time

import pytest


@pytest.fixture(autouse=True)
def _real_clock_afterwards(monkeypatch, in_tmp_path):
    monkeypatch.setattr("batchfit.trial.stopwatch.time", time)

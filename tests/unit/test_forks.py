"""Work that is shared with forks gives what it would give here, and leaves no process."""

import os
import sys
import time

import psutil
import pytest

from batchfit.core import host
from batchfit.core.forks import results_in_order
from batchfit.core.units import MIB
from batchfit.memory.replay import Replayer, Runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def test_the_processes_take_turns_and_the_results_keep_their_order():
    items, pids = zip(*results_in_order(lambda item: (item, os.getpid()), range(7), 3), strict=True)
    assert items == tuple(range(7))
    assert len(set(pids)) == 3 and pids[::3] == (os.getpid(),) * 3


def test_what_a_dead_fork_owes_is_computed_here():
    parent = os.getpid()

    def square(item):
        if item == 3 and os.getpid() != parent:
            os._exit(1)
        return item**2

    assert list(results_in_order(square, range(7), 2)) == [item**2 for item in range(7)]


def test_all_is_computed_here_if_forking_is_refused(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(results_in_order(str, range(3), 3)) == ["0", "1", "2"]


def test_stopping_early_ends_the_forks():
    results = results_in_order(lambda item: time.sleep(600) if item > 1 else os.getpid(), range(4), 2)
    next(results)
    fork = next(results)
    results.close()
    assert not psutil.pid_exists(fork)


@pytest.mark.parametrize(("failing_seed", "done", "first_seed"), [(None, 12, 0), (6, None, 6)])
def test_replays_do_not_depend_on_the_cores(monkeypatch, failing_seed, done, first_seed):
    def events(size, seed):
        for block in range(20_000 + seed):
            yield from [(block, size * MIB), (block, 0)]
        yield 50_000, 200 * MIB if seed == failing_seed else 1

    found = []
    for cores in (1, 4):
        monkeypatch.setattr(host, "cores_for_forks", lambda cores=cores: cores)
        replayer, runs = Replayer(), Runs(events, list(range(12)))
        found.append((replayer.survive(runs, 8, 100 * MIB), runs.seeds[0], replayer.requests))
    assert found[0] == found[1] and found[0][:2] == (done, first_seed)

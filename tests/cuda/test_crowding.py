"""Another process takes the GPU's memory during a search."""

import contextlib
from dataclasses import replace

import pytest

import batchfit
from batchfit.finder import crowding
from batchfit.report.progress import Progress
from benchmarks.runs import full_run
from tests.cuda.test_libraries import MLP
from tests.cuda.test_memory import WIDE, pinned_unless_flushed, search, tiny_model
from tests.support.gpu import MIB, another_process_holding


def search_beside_a_visitor(mib, arrives, leaves, isolation="none"):
    """It arrives after that many trials. It leaves after that many, or during the first wait, or never."""
    done, trial_done = [], Progress.trial_done

    def count(progress, trial):
        trial_done(progress, trial)
        done.append(trial)
        move()

    def move():
        if len(done) == arrives:
            visit.enter_context(another_process_holding(mib))
        if len(done) == leaves:
            visit.close()

    with contextlib.ExitStack() as visit:
        Progress.trial_done, crowding._wait = count, lambda *_: leaves == "wait" and visit.close()
        move()
        result = search(MLP, isolation=isolation)
    return result.batch_size, " ".join(result.warnings)


@pytest.fixture(scope="module")
def undisturbed(gpu):
    return gpu.run(4096, search, MLP, isolation="none").batch_size


@pytest.mark.parametrize(
    ("mib", "arrives", "leaves", "isolation", "said"),
    [
        pytest.param(2800, 2, "wait", "none", "for a while", id="at the validation"),
        pytest.param(2800, 0, 2, "none", "for a while", id="during the probes"),
        pytest.param(3490, 0, "wait", "none", "for a while", id="no size fits"),
        pytest.param(3700, 0, "wait", "process", "too short to start", id="no context fits"),
    ],
)
def test_a_short_visit_does_not_change_the_answer(emulated_gpu, undisturbed, mib, arrives, leaves, isolation, said):
    size, warnings = emulated_gpu.run(4096, search_beside_a_visitor, mib, arrives, leaves, isolation)
    assert size == pytest.approx(undisturbed, rel=0.03)
    assert said in warnings
    assert "already taken" not in warnings


def test_a_process_that_stays_is_allowed_for(gpu):
    size, warnings = gpu.run(4096, search_beside_a_visitor, 2000, 2, None)
    assert "still held it" in warnings
    left_mib = 4096 - 2000 - gpu.context_mib
    assert gpu.survives(left_mib, full_run, MLP, size)
    assert not gpu.survives(left_mib, full_run, MLP, int(size / 0.85))


def error_beside_a_visitor(**options):
    crowding._wait = lambda *_: None
    workload = replace(WIDE, model=tiny_model, step=pinned_unless_flushed)
    with another_process_holding(1500), pytest.raises(batchfit.DoesNotFitError) as raised:
        search(workload, margin=0.2, min_size=128, max_size=128, isolation="none", **options)
    return str(raised.value)


def test_another_process_is_not_blamed_for_the_users_own_limit(gpu):
    said = gpu.run(4096, error_beside_a_visitor, memory_limit=1000 * MIB)
    assert "replays" in said and "already taken" not in said


def test_another_process_does_not_hide_the_cause_that_a_trial_found(emulated_gpu):
    said = emulated_gpu.run(1000 + 1500 + 2 * emulated_gpu.context_mib, error_beside_a_visitor)
    assert "replays" in said and "already taken" in said

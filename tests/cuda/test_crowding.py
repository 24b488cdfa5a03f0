"""Another process takes the GPU's memory during a search."""

import contextlib

import pytest

from batchfit.finder import crowding
from batchfit.report.progress import Progress
from benchmarks.runs import full_run
from tests.cuda.test_libraries import MLP
from tests.cuda.test_memory import search
from tests.support.gpu import another_process_holding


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

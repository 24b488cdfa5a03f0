"""Real kills, crashes, hangs and bugs."""

import ctypes
import os
import signal
import sys
import time

import pytest
from torch import nn
from torch.utils.data import DataLoader, default_collate

from batchfit import WorkloadError
from batchfit.finder import loop
from batchfit.search.space import Attempt
from tests.support.small import classifier, failing_above, in_process, in_workers, labelled, raising


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def killing_collate(samples):
    return kill() if len(samples) > 3 else default_collate(samples)


@pytest.mark.parametrize(
    ("options", "outcome", "limit", "said"),
    [
        ({"step": failing_above(3, kill)}, "host_out_of_memory", "host_memory", "SIGKILL"),
        ({"step": failing_above(3, lambda: ctypes.string_at(0))}, "error", "error", "SIGSEGV"),
        ({"step": failing_above(3, lambda: time.sleep(999)), "timeout": 4}, "timeout", "timeout", "timeout=4"),
        (
            {"data": DataLoader(labelled(), num_workers=1, collate_fn=killing_collate)},
            "host_out_of_memory",
            "host_memory",
            "DataLoader worker",
        ),
    ],
    ids=["killed", "segfault", "hang", "loader worker killed"],
)
def test_an_ambiguous_end_bounds_the_search_with_a_warning(options, outcome, limit, said):
    result = in_workers(mode="power", **options)
    assert [(trial.batch_size, trial.outcome) for trial in result.trials] == [(2, "fit"), (4, outcome), (2, "fit")]
    assert result.limited_by == limit
    assert any(said in warning and "smaller sizes pass" in warning for warning in result.warnings)


def test_a_crash_at_every_size_is_the_workloads_fault():
    with pytest.raises(WorkloadError, match=r"Even batch size 1 fails.*exited with status 3"):
        in_workers(step=failing_above(0, lambda: os._exit(3)))


def test_an_error_that_ruins_the_context_gets_a_new_worker():
    ruin = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    result = in_workers(step=failing_above(3, ruin), mode="binsearch")
    assert [trial.batch_size for trial in result.trials] == [2, 4, 3, 3]
    assert result.trials[0].pid == result.trials[1].pid != result.trials[2].pid


def test_a_bug_is_never_taken_for_lack_of_memory_and_keeps_its_traceback():
    def buggy_line():
        return {}["missing"]

    with pytest.raises(WorkloadError, match="KeyError: 'missing'") as caught:
        in_workers(step=failing_above(3, buggy_line), mode="power")
    assert isinstance(caught.value, RuntimeError)
    assert "in buggy_line" in caught.value.traceback
    assert [trial.outcome for trial in caught.value.trials] == ["fit", "error"]


def test_sys_exit_in_a_step_is_a_workload_error():
    with pytest.raises(WorkloadError, match="SystemExit"):
        in_process(step=failing_above(0, sys.exit))


def test_a_size_too_small_for_batch_norm_moves_the_search_up():
    def ghost_batches(model, batch):
        return sum(model(part).sum() for part in batch[0].chunk(4))

    result = in_process(nn.Sequential(nn.BatchNorm1d(4), classifier()), step=ghost_batches, mode="power", max_size=16)
    assert [trial.outcome for trial in result.trials[:3]] == ["too_small", "too_small", "fit"]
    assert result.batch_size == 16


def test_xlas_graph_limit_stops_at_once_with_its_remedy():
    limit = RuntimeError("INVALID_ARGUMENT: Computation requires more parameters (546) than supported (limit 236).")
    with pytest.raises(WorkloadError, match=r"(?s)546.*at any batch size") as caught:
        in_process(step=failing_above(0, raising(limit)))
    assert len(caught.value.trials) == 1


def test_an_error_at_a_larger_size_keeps_the_size_that_was_validated(monkeypatch):
    def validate_4_then_8(trials, space):
        return Attempt.validating(4 + 4 * len(trials))

    monkeypatch.setattr(loop, "next_attempt", validate_4_then_8)
    result = in_workers(step=failing_above(4, raising(KeyError("bad sample"))))
    assert (result.batch_size, result.validated, result.limited_by) == (4, True, "error")
    assert any("KeyError: 'bad sample'" in warning for warning in result.warnings)


def test_a_worker_that_cannot_start_keeps_the_size_that_was_validated(monkeypatch, tmp_path):
    class OpensOnce(list):
        def __reduce__(self):
            return lambda samples: samples if (tmp_path / "there").exists() else sys.exit("gone"), (list(self),)

    def validate_4_then_8(trials, space):
        if trials:
            (tmp_path / "there").unlink()
        return Attempt.validating(4 + 4 * len(trials))

    (tmp_path / "there").touch()
    monkeypatch.setattr(loop, "next_attempt", validate_4_then_8)
    result = in_workers(data=OpensOnce(labelled()))
    assert (result.batch_size, result.limited_by) == (4, "error")
    assert any("gone" in warning for warning in result.warnings)

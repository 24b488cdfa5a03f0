"""Replays run whenever they can, and the result says when they did not."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import batchfit
from batchfit.memory import replay
from benchmarks import models
from benchmarks.data import Fixed
from benchmarks.named import named_workloads
from benchmarks.runs import full_run
from benchmarks.workload import Workload
from tests.cuda.test_memory import WIDE, keeping, pinned_unless_flushed, search, tiny_model
from tests.support.gpu import MIB


def leaking(model, batch):
    torch.kept_by_the_user = torch.empty(1000, device="cuda")
    return pinned_unless_flushed(model, batch)


def growing(model, batch):
    model.history = [*getattr(model, "history", []), torch.empty(MIB // 8, dtype=torch.uint8, device="cuda")]
    return pinned_unless_flushed(model, batch)


@pytest.mark.parametrize("step", [leaking, growing])
def test_a_trial_that_leaks_or_grows_is_replayed_all_the_same(gpu, step):
    options = {"memory_limit": 1000 * MIB, "margin": 0.2, "min_size": 128, "max_size": 128, "isolation": "none"}
    with pytest.raises(batchfit.DoesNotFitError, match="replays"):
        gpu.run(4096, search, replace(WIDE, model=tiny_model, step=step), **options)


def search_with_broken_replays():
    replay.CachingAllocator.run = lambda *_: 1 / 0
    return search(WIDE, isolation="none")


def test_an_error_inside_a_replay_is_not_blamed_on_the_size(gpu):
    result = gpu.run(4096, search_with_broken_replays)
    assert result.trials[-1].fits and result.peak_bytes > 0.85 * result.budget_bytes
    assert any("could not be replayed (a replay raised ZeroDivisionError" in warning for warning in result.warnings)


def search_with_no_work_to_spare(workload):
    replay.MOST_REQUESTS = 0
    return search(workload, isolation="none")


def test_replays_that_run_out_of_work_say_so_and_do_not_shrink_the_size(gpu):
    workload = named_workloads()["variable-length"]
    whole, short = (
        gpu.run(4096, search, workload, isolation="none"),
        gpu.run(4096, search_with_no_work_to_spare, workload),
    )
    assert short.batch_size >= 0.9 * whole.batch_size
    assert ["only 4 of 24 longer runs" in " ".join(result.warnings) for result in (whole, short)] == [False, True]


def search_under(settings):
    torch.cuda.memory._set_allocator_settings(settings)
    return " ".join(search(WIDE, target_batch_size=7, isolation="none").warnings)


def test_an_allocator_setting_that_the_model_lacks_is_named(gpu):
    assert "no model of roundup_power2_divisions" in gpu.run(4096, search_under, "roundup_power2_divisions:4")
    assert "replay" not in gpu.run(4096, search_under, "max_split_size_mb:128")


def many_layers():
    return nn.Sequential(
        *(layer for _ in range(1000) for layer in (nn.Linear(32, 32), nn.GELU())), models.MeanOverPositions()
    )


def test_a_model_of_1000_small_layers_gets_85_percent_of_the_most(gpu):
    workload = Workload("layers", 1024, many_layers, Fixed(60, 100, 32))
    size = gpu.run(1024, search, workload).batch_size
    assert gpu.survives(1024, full_run, workload, size)
    assert not gpu.survives(1024, full_run, workload, int(size / 0.85) + 1)


def warnings_on_sorted_data(step):
    data = [(torch.ones(length, 32), 0) for length in range(8, 400)]

    def pad(samples):
        return nn.utils.rnn.pad_sequence([x for x, _ in samples], True), torch.zeros(len(samples), dtype=torch.long)

    workload = replace(WIDE, model=tiny_model, dataset=data, collate=pad, shuffle=False, step=step)
    return " ".join(search(workload, target_batch_size=16, validation_steps=12, isolation="none").warnings)


def test_batches_that_get_longer_are_not_taken_for_growth_and_do_not_hide_it(gpu):
    assert "grows" not in gpu.run(2048, warnings_on_sorted_data, WIDE.step)
    assert "grows by 4 MiB" in gpu.run(2048, warnings_on_sorted_data, keeping)


def test_under_a_target_the_forecast_leads_straight_to_the_largest_planned_size(emulated_gpu):
    result = emulated_gpu.run(4096, search, WIDE, isolation="none", target_batch_size=8192)
    *probes, validation = result.trials
    assert probes[-1].forecast_size == validation.batch_size == result.batch_size == 64

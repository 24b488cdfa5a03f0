"""What cuDNN, streams and lazily loaded kernels do to memory."""

import math
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from batchfit.devices.cuda_trace import CudaTrace
from batchfit.memory import reductions
from batchfit.memory.allocator import CachingAllocator
from benchmarks import models
from benchmarks.data import Fixed, Sequences
from benchmarks.runs import full_run
from benchmarks.workload import Workload, classify
from tests.cuda.test_memory import search
from tests.support.gpu import MIB

CONVOLUTIONAL = Workload("conv", 2048, partial(models.convolutional, 32, 2), Fixed(1500, 3, 64, 64))
MLP = Workload("mlp", 2048, partial(models.token_mlp, 16, 256, 2), Fixed(6000, 256, 16))


def with_workspaces(benchmark, function, *arguments, **named):
    os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "0"
    torch.backends.cudnn.benchmark = benchmark
    return function(*arguments, **named)


def test_the_scratch_of_cudnn_benchmark_is_not_counted_as_needed(emulated_gpu):
    plain, timed = (
        emulated_gpu.run(2048, with_workspaces, benchmark, search, CONVOLUTIONAL, isolation="none")
        for benchmark in (False, True)
    )
    assert timed.batch_size >= 0.9 * plain.batch_size  # its flushes lay the cache out differently
    assert timed.trials[1].phase_bytes == plain.trials[1].phase_bytes
    assert len(timed.trials) <= 5
    assert not [warning for warning in timed.warnings if "replay" in warning or "slower plan" in warning]
    assert emulated_gpu.survives(2048, with_workspaces, True, full_run, CONVOLUTIONAL, timed.batch_size)


def one_convolution():
    return nn.Sequential(nn.Conv2d(3, 64, 1, bias=False), nn.MaxPool2d(64), nn.Flatten())


@pytest.mark.parametrize(("size", "falls_back"), [(300, False), (750, True)])
def test_a_size_that_fits_only_with_a_slower_plan_gets_a_warning(emulated_gpu, size, falls_back):
    """The output takes 1 MiB a sample, and the fast plan half as much again."""
    workload = replace(CONVOLUTIONAL, model=one_convolution, optimizer=None, loop="lean")
    options = {"min_size": size, "max_size": size, "memory_limit": "1GiB", "task": "eval", "isolation": "none"}
    result = emulated_gpu.run(2048, with_workspaces, False, search, workload, **options)
    assert any("slower plan" in warning for warning in result.warnings) == falls_back


def search_twice_with_an_rnn(workload):
    in_workers = search(workload)
    state = torch.cuda.get_rng_state()
    here = search(workload, isolation="none")
    assert torch.equal(state, torch.cuda.get_rng_state())
    return in_workers, here


def test_the_state_that_an_rnn_keeps_for_dropout_is_no_leak(gpu):
    workload = Workload("lstm", 2048, partial(models.Recurrent, 256, 2, 1000), Sequences([64] * 6000, [64] * 6000))
    in_workers, here = gpu.run(2048, search_twice_with_an_rnn, workload)
    assert all(trial.baseline_restored for trial in in_workers.trials + here.trials)
    assert len({trial.pid for trial in in_workers.trials if not trial.validation}) == 1
    assert gpu.survives(2048, full_run, workload, in_workers.batch_size)


def traced_and_real_states_on_two_streams():
    os.environ["EMULATED_GPU_LAG"] = "5"
    torch.cuda.init()
    side, trace, reserved = torch.cuda.Stream(), CudaTrace(0), {}
    for step in range(30):
        with torch.cuda.stream(side):
            batch = torch.zeros((20 + step % 3 * 7) * MIB, dtype=torch.uint8, device="cuda")
        batch.record_stream(torch.cuda.current_stream())
        batch = batch + 1
        reserved[trace.event_count()] = torch.cuda.memory_reserved()
    events, modelled = trace.stop(), {}
    for position in reserved:
        (allocator := CachingAllocator(1 << 40)).run(events[:position])
        modelled[position] = allocator.reserved_bytes
    return modelled, reserved


def test_replays_keep_a_cache_for_each_stream_and_free_a_shared_block_when_it_is_complete(gpu):
    modelled, reserved = gpu.run(2048, traced_and_real_states_on_two_streams)
    assert modelled == reserved


def with_a_side_stream(model, batch):
    """What it frees serves no request of the main stream, unless the cache is flushed."""
    model.side = getattr(model, "side", None) or torch.cuda.Stream()
    with torch.cuda.stream(model.side):
        torch.empty(len(batch[0]) * MIB, dtype=torch.uint8, device="cuda")
    return classify(model, batch)


def retries_in_a_run(workload, size):
    full_run(workload, size)
    return torch.cuda.memory_stats()["num_alloc_retries"]


def test_a_search_on_two_streams_avoids_a_flush_at_every_step(gpu):
    workload = replace(MLP, step=with_a_side_stream)
    size = gpu.run(2048, search, workload, isolation="none").batch_size
    steps = 2 * len(MLP.dataset) / size
    assert gpu.run(2048, retries_in_a_run, workload, size) < steps / 2
    assert gpu.run(2048, retries_in_a_run, workload, int(size / 0.85)) > steps / 2


def loading_kernels(function, *arguments, **named):
    os.environ["EMULATED_GPU_KERNEL_BYTES"] = str(8 * MIB)
    return function(*arguments, **named)


def with_metrics(model, batch):
    """Evaluation has kernels of its own."""
    for name in () if model.training else ("sin", "cos", "tan", "exp", "log", "erf", "sinh", "cosh", "asin", "acos"):
        for dtype in (torch.half, torch.float, torch.double):
            getattr(torch.ones(8, device="cuda", dtype=dtype), name)()
    return classify(model, batch)


def test_kernels_that_load_after_the_first_step_come_out_of_the_budget(emulated_gpu):
    workload = replace(MLP, step=with_metrics, val_dataset=Fixed(16, 256, 16))
    result = emulated_gpu.run(2048, loading_kernels, search, workload)
    without = emulated_gpu.run(2048, loading_kernels, search, MLP, max_size=2, isolation="none")
    assert without.budget_bytes - result.budget_bytes >= 30 * 8 * MIB
    assert emulated_gpu.survives(2048, loading_kernels, full_run, workload, result.batch_size)
    assert not emulated_gpu.survives(2048, loading_kernels, full_run, workload, math.ceil(result.batch_size / 0.85))


def what_inductor_sees_at_the_short_batch():
    seen = {}

    def step(model, batch):
        seen[len(batch[0])] = torch.accelerator.max_memory_allocated(), torch._inductor.config.autotune_local_cache
        return model(batch[0]).sum()

    workload = replace(MLP, model=lambda: torch.compile(MLP.model(), backend="eager"), dataset=Fixed(205, 256, 16))
    result = search(replace(workload, step=step), min_size=100, max_size=100, isolation="none")
    return *seen[5], result.trials[-1].tensor_peak_bytes


def test_the_short_batch_is_tuned_on_a_cold_cache_and_may_use_the_runs_whole_peak(gpu):
    allowed, is_cached, peak = gpu.run(2048, what_inductor_sees_at_the_short_batch)
    assert allowed >= 0.95 * peak
    assert not is_cached


def test_the_peak_stays_under_a_cap_that_loading_kernels_have_lowered(emulated_gpu):
    trials = emulated_gpu.run(2048, loading_kernels, search, CONVOLUTIONAL, mode="binsearch").trials
    assert all(trial.peak_bytes <= trial.cap_bytes for trial in trials if trial.fits)


def test_forecasts_scale_workspaces_that_the_size_does_not_divide(emulated_gpu):
    workload = Workload("lstm", 2048, partial(models.Recurrent, 512, 2, 1000), Sequences([64] * 3000, [64] * 3000))
    result = emulated_gpu.run(2048, search, workload)
    assert sum(not trial.fits for trial in result.trials) <= 1 and len(result.trials) <= 5
    assert emulated_gpu.survives(2048, full_run, workload, result.batch_size)
    assert not emulated_gpu.survives(2048, full_run, workload, int(result.batch_size / 0.85))


def reduction_buffers(rows):
    inputs = torch.ones(rows, 2048, device="cuda")
    trace = CudaTrace(0)
    inputs.sum(0)
    inputs.square().neg()
    return reductions.buffer_counts(trace.stop())


def test_a_reductions_buffer_is_recognised_and_does_not_follow_the_size(gpu):
    (smaller,), (larger,) = (gpu.run(8192, reduction_buffers, rows) for rows in (100_000, 300_000))
    assert smaller <= larger < 1.5 * smaller

"""PyTorch's CUDA allocator, for real. Each function without ``test_`` runs in a new process on the GPU."""

import math
import multiprocessing
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import batchfit
from batchfit.devices import cuda_trace
from batchfit.finder import crowding
from benchmarks import models
from benchmarks.advice import advice_workloads
from benchmarks.data import Fixed
from benchmarks.generated import drawn_workload
from benchmarks.named import named_workloads
from benchmarks.runs import full_run
from tests.support.gpu import MIB, another_process_holding
from tests.support.small import loss


def search(workload, **options):
    return batchfit.find_batch_size(
        workload.model(),
        workload.loader(2),
        step=workload.step,
        optimizer=workload.optimizer,
        val_data=workload.val_loader(2),
        precision=workload.precision,
        loop=workload.loop,
        progress=False,
        **options,
    )


def search_without_touching_cuda(workload, **options):
    result = search(workload, **options)
    assert not torch.cuda.is_initialized()
    return result


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("resnet50", "binsearch"),
        pytest.param("gpt2", "binsearch", marks=pytest.mark.slow),
        ("heavy-validation", "auto"),
        ("dlrm", "auto"),
        ("kernel-limit", "auto"),
    ],
)
def test_the_size_survives_a_full_run_and_is_85_percent_of_the_most(gpu, name, mode):
    workload = named_workloads()[name]
    if name == "resnet50":
        pytest.importorskip("torchvision")
    result = gpu.run(workload.memory_mib, search_without_touching_cuda, workload, mode=mode)
    assert result.validated
    assert result.limited_by == ("kernel" if name == "kernel-limit" else "memory")
    assert result.peak_bytes <= 0.95 * result.budget_bytes
    assert all(trial.baseline_restored for trial in result.trials)
    assert mode != "auto" or len(result.trials) <= 6
    assert gpu.survives(workload.memory_mib, full_run, workload, result.batch_size)
    assert not gpu.survives(workload.memory_mib, full_run, workload, math.floor(result.batch_size / 0.85) + 1)


def test_fragmentation_that_shows_only_in_the_second_epoch_is_caught(emulated_gpu):
    workload = replace(named_workloads()["heavy-validation"], loop="lean")
    assert not emulated_gpu.survives(8192, full_run, workload, 144)
    result = emulated_gpu.run(8192, search, workload, target_batch_size=144, isolation="none")
    assert "fragmentation" in result.trials[0].message
    assert result.batch_size == 72


def test_fragmentation_that_takes_many_equal_steps_is_caught(emulated_gpu):
    pytest.importorskip("timm")
    workload = replace(advice_workloads()["resnet10t"], epochs=4)
    assert not emulated_gpu.survives(2048, full_run, workload, 62)
    with pytest.raises(batchfit.DoesNotFitError, match="fragmentation"):
        emulated_gpu.run(2048, search, workload, min_size=62, max_size=62, isolation="none")
    size = emulated_gpu.run(2048, search, workload, isolation="none").batch_size
    assert size >= 53
    assert emulated_gpu.survives(2048, full_run, workload, size)


def test_fragmentation_that_takes_epochs_of_shuffling_is_caught(emulated_gpu):
    workload = replace(named_workloads()["encoder-decoder"], epochs=4, loop="lean")
    assert emulated_gpu.survives(8192, full_run, replace(workload, epochs=2), 313)
    assert not emulated_gpu.survives(8192, full_run, workload, 313)
    with pytest.raises(batchfit.DoesNotFitError, match=r"fragmentation.*expandable_segments"):
        emulated_gpu.run(8192, search, workload, min_size=313, max_size=313, isolation="none")


@pytest.mark.parametrize(
    ("seed", "samples", "mib", "size"),
    [
        pytest.param(50, 657, 3391, 53, id="the longest target meets sources of 127, not 128"),
        pytest.param(275, 3822, 6046, 358, id="the loop moves its batch before zero_grad"),
        pytest.param(2030, 327, 3914, 26, id="a true order that is replayed a little off"),
    ],
)
def test_a_size_that_lasts_only_through_the_trials_own_packing_is_refused(emulated_gpu, seed, samples, mib, size):
    workload = replace(drawn_workload(seed, samples, heavy_tails=False), loop="lean")
    assert not emulated_gpu.survives(mib, full_run, workload, size)
    with pytest.raises(batchfit.DoesNotFitError, match="fragmentation"):
        emulated_gpu.run(mib, search, workload, min_size=size, max_size=size, isolation="none")


def warnings_with_and_without_replays():
    replayed = search(WIDE, isolation="none").warnings
    torch.cuda.memory._record_memory_history(context=None)
    return replayed, search(WIDE, isolation="none").warnings


def test_a_result_that_replays_could_not_check_says_so(gpu):
    found = gpu.run(4096, warnings_with_and_without_replays)
    assert ["could not be replayed" in " ".join(warnings) for warnings in found] == [False, True]


def trace_of_a_chain(length):
    cuda_trace._BUFFER_EVENTS = 20
    torch.cuda.init()
    trace, counts = cuda_trace.CudaTrace(0), []
    for count in range(1, length + 1):
        kept = torch.empty(count, dtype=torch.uint8, device="cuda")
        counts.append(trace.event_count())
    del kept
    return trace.stop(), counts


def test_a_recording_longer_than_pytorchs_buffer_is_whole(gpu):
    events, counts = gpu.run(2048, trace_of_a_chain, 50)
    assert counts == list(range(1, 100, 2))
    assert [count for _, count in events if count] == list(range(1, 51))
    assert [block for block, count in events if not count] == [block for block, count in events if count]


WIDE = replace(named_workloads()["accumulation"], trainer_options=None)


def search_with_the_model_on_the_gpu(isolation):
    model = WIDE.model().cuda()
    model.register_buffer("marker", torch.arange(1000.0).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    loss(model, [tensor.cuda() for tensor in next(iter(WIDE.loader(2)))]).backward()
    optimizer.step()
    torch._C._cuda_clearCublasWorkspaces()
    parameters, allocated = list(model.parameters()), torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = batchfit.find_batch_size(model, WIDE.dataset, optimizer=optimizer, progress=False, isolation=isolation)
    assert all(a is b and a.is_cuda and a.grad.is_cuda for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(state["exp_avg"].is_cuda for state in optimizer.state.values())
    assert model.marker.cpu().tolist() == list(range(1000))
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == allocated
    return result.batch_size


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_model_already_on_the_gpu_is_not_counted_twice_and_comes_back(gpu, isolation):
    memory_mib = 8192 if gpu.is_emulated else 16384  # whose margin has room for the worker's own context
    from_the_host = gpu.run(memory_mib, search, WIDE, isolation="none").batch_size
    assert gpu.run(memory_mib, search_with_the_model_on_the_gpu, isolation) == pytest.approx(from_the_host, rel=0.04)


def search_beside_another_process(mib):
    crowding.WAITS_SECONDS = (0,)
    with another_process_holding(mib):
        result = search(WIDE, isolation="none")
        torch.cuda.empty_cache()
        full_run(WIDE, result.batch_size)
    return result


def test_what_another_process_holds_is_allowed_for_and_named(gpu):
    result = gpu.run(8192, search_beside_another_process, 4000)
    assert result.budget_bytes < (8192 - 4000) * MIB
    assert any("another process" in warning for warning in result.warnings)
    with pytest.raises(batchfit.DoesNotFitError, match=r"^Memory on cuda:0 was already taken.*another process"):
        gpu.run(8192, search_beside_another_process, 7000)


def search_after_a_leak():
    leaked = torch.empty(3000 * MIB, dtype=torch.uint8, device="cuda")
    return search(WIDE, target_batch_size=2), leaked


def test_what_this_process_holds_is_named_and_the_model_not_blamed(gpu):
    with pytest.raises(batchfit.DoesNotFitError, match=r"2\.93 GiB by this process.*Free that memory"):
        gpu.run(4096, search_after_a_leak)


def search_under_a_fraction():
    torch.cuda.set_per_process_memory_fraction(2048 * MIB / torch.cuda.mem_get_info()[1])
    return search(WIDE, target_batch_size=2).budget_bytes


def search_then_fork():
    search(WIDE, target_batch_size=2)
    child = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    child.start()
    child.join()
    return child.exitcode


def test_a_caller_that_had_not_touched_cuda_can_still_fork_and_use_it(gpu):
    assert gpu.run(2048, search_then_fork) == 0


def test_the_callers_memory_fraction_travels(gpu):
    assert gpu.run(8192, search_under_a_fraction) == pytest.approx(2048 * MIB, rel=0.001)


def test_the_margin_is_a_share_of_memory_not_of_samples(gpu):
    result = gpu.run(8192, search, WIDE, memory_limit="2GiB", margin=0.2, mode="binsearch", isolation="none")
    assert 0.75 * 2048 * MIB <= result.peak_bytes <= 0.8 * 2048 * MIB
    assert result.batch_size < 0.75 * result.max_batch_size


def keeping(model, batch):
    model.history = [*getattr(model, "history", []), torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")]
    return loss(model, batch)


def steps_until_memory_runs_out(size):
    steps = []
    with pytest.raises(torch.OutOfMemoryError):
        full_run(
            replace(WIDE, dataset=Fixed(10**6, 64, 32), step=lambda *both: steps.append(1) or keeping(*both)), size
        )
    return len(steps)


def test_growth_is_warned_of_with_the_step_at_which_it_runs_out(gpu):
    result = gpu.run(2048, search, replace(WIDE, step=keeping), target_batch_size=8, isolation="none")
    (step,) = re.findall(r"grows by 4 MiB with every step.* step (\d+)", " ".join(result.warnings))
    assert int(step) == pytest.approx(gpu.run(2048, steps_until_memory_runs_out, 8), rel=0.15)


def leaking(model, batch):
    if len(batch[0]) == 2:
        torch.kept_by_the_user = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    return loss(model, batch)


def test_no_later_trial_inherits_a_leak(gpu):
    first, second, _ = gpu.run(4096, search, replace(WIDE, step=leaking), mode="power", max_size=4).trials
    assert (first.baseline_restored, second.baseline_restored) == (False, True)
    assert first.leaked_bytes >= 100 * MIB
    assert second.pid != first.pid


def churning(model, batch):
    """Above size 8, needs one large block and then many small ones, which fit only by flushing the cache."""
    if len(batch[0]) > 8:
        torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
        [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(600)]
    return loss(model, batch)


def test_a_size_that_fits_only_through_constant_retries_is_not_recommended(gpu):
    small = replace(WIDE, model=tiny_model, step=churning)
    result = gpu.run(4096, search, small, memory_limit="1GiB", mode="power", max_size=16, isolation="none")
    assert (result.max_batch_size, result.batch_size) == (16, 8)
    assert "retries" in result.trials[-2].message


def tiny_model():
    return models.token_mlp(32, 16, 1)


def heavy_model():
    return nn.Sequential(nn.Linear(32, 8192), nn.Linear(8192, 8192), models.MeanOverPositions())


def test_the_optimizers_temporaries_are_named_when_they_set_the_peak(gpu):
    result = gpu.run(2048, search, replace(WIDE, model=heavy_model), target_batch_size=2, isolation="none")
    assert any("optimizer's temporaries set the peak" in warning for warning in result.warnings)
    assert result.memory.optimizer_bytes == pytest.approx(2 * result.memory.weights_bytes, rel=0.01)


def two_sizes_of_block(model, batch):
    """A small tensor that stays pins each large block in turn."""
    model.pins = getattr(model, "pins", [])
    if len(model.pins) < 2:
        torch.empty((400 + 20 * len(model.pins)) * MIB, dtype=torch.uint8, device="cuda")
        model.pins.append(torch.empty(30 * MIB, dtype=torch.uint8, device="cuda"))
    return loss(model, batch)


def pinned_unless_flushed(model, batch):
    """Under a cap of 800 MiB the second block flushes the first. With more room the first stays, and gets pinned."""
    if not hasattr(model, "pin"):
        torch.empty(400 * MIB, dtype=torch.uint8, device="cuda")
        torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
        large = torch.empty(450 * MIB, dtype=torch.uint8, device="cuda")
        model.pin = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        del large
        torch.empty(640 * MIB, dtype=torch.uint8, device="cuda")
    return loss(model, batch)


def run_within(mib, workload, size):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])
    full_run(workload, size)


def test_a_size_that_fits_under_the_margin_but_not_with_all_the_memory_is_refused(gpu):
    workload = replace(WIDE, model=tiny_model, step=pinned_unless_flushed)
    assert gpu.survives(4096, run_within, 800, workload, 128)
    assert not gpu.survives(4096, run_within, 1000, workload, 128)
    options = {"memory_limit": 1000 * MIB, "margin": 0.2, "min_size": 128, "max_size": 128, "isolation": "none"}
    with pytest.raises(batchfit.DoesNotFitError, match="replays"):
        gpu.run(4096, search, workload, **options)


def test_reserved_memory_far_above_allocated_is_named(gpu):
    workload = replace(WIDE, model=tiny_model, step=two_sizes_of_block)
    result = gpu.run(4096, search, workload, memory_limit="1GiB", target_batch_size=2, isolation="none")
    assert any("far exceeds allocated" in warning and "expandable_segments" in warning for warning in result.warnings)

"""The reserve in host memory, under the real allocator."""

import contextlib
import inspect
import os
import random
import re
import sys

import pytest
import torch

import batchfit
from batchfit._compat import cuda, cuda_pools
from batchfit.net import forced_overflow, history, long_lived, reserve, watch
from batchfit.net.device_net import DeviceNet
from batchfit.net.proof import Proof
from benchmarks.drawn.script import draw_script
from tests.net import loops
from tests.net.loops import CARD_MIB, MIB, SIZE, SPIKE_STEP, STEPS, USUAL_LENGTH, in_host_memory, train, under_net

FORWARD_LINE = inspect.getsourcelines(train)[1] + 4
WITHOUT = "the run goes on without a reserve in host memory"


def and_what_stays(function):
    function()
    return in_host_memory()


@pytest.mark.parametrize("run", [loops.plain, loops.compiled, loops.lightning, loops.trainer, loops.inference])
def test_a_spike_above_the_card_is_outlived_and_nothing_stays_in_host_memory(gpu, run):
    assert not gpu.survives(CARD_MIB, run)
    stayed, (first, summary) = gpu.run(CARD_MIB, under_net, and_what_stays, run)
    assert stayed == 0
    assert re.match(rf"step {SPIKE_STEP} overflowed.*loops\.py:\d+: [\d.]+ [MG]iB went to host memory", first)
    assert summary.startswith(f"1 of {STEPS} steps overflowed") and "% of this one should fit" in summary


def with_history(is_kept):
    history._MOST_SHARE = 1e9 if is_kept else 0
    history._REVIEW_SECONDS = 0
    history._HIDDEN_LOOKS = 2
    watch._SECONDS_BETWEEN_LOOKS = 0
    loops.plain()


def test_the_line_is_exact_while_the_history_is_cheap_and_else_the_next_look_names_its_own(gpu):
    assert f"overflowed at {loops.__file__}:{FORWARD_LINE}:" in gpu.run(CARD_MIB, under_net, with_history, True)[1][0]
    assert "overflowed, before " in gpu.run(CARD_MIB, under_net, with_history, False)[1][0]


def small_tensors():
    def spike(step):
        if step == 3:
            count = torch.cuda.mem_get_info()[1] // MIB
            assert len([torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in range(count)]) == count

    train([10] * 5, between=spike)


def test_a_spike_of_small_tensors_is_outlived_too(emulated_gpu):
    stayed, said = emulated_gpu.run(CARD_MIB, under_net, and_what_stays, small_tensors)
    assert stayed == 0 and "1 of 5 steps overflowed" in said[-1]


def test_a_run_that_lives_on_flushes_seldom_overflows_and_is_not_told_to_shrink(emulated_gpu):
    rising = range(500, 1100, 2)  # each step needs larger segments than the cache has
    assert emulated_gpu.survives(CARD_MIB, train, rising)
    _, (summary,) = emulated_gpu.run(CARD_MIB, under_net, train, rising)
    assert int(summary.split()[0]) <= 0.01 * len(rising) and "no smaller size is needed" in summary


def run_text(text, size):
    sys.argv[1:] = ["--batch-size", str(size)]
    exec(text.replace("time.sleep(", "float("), {"__name__": "__main__"})


def with_a_pinned_segment():
    torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    output = torch.empty(7 * MIB, dtype=torch.uint8, device="cuda")
    view = output[5:]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    long_lived.unpin_segments(0)
    torch.cuda.empty_cache()
    return before // MIB, torch.cuda.memory_reserved() // MIB, view.data_ptr() - output.data_ptr()


def test_a_small_tensor_is_moved_out_of_the_large_segment_that_it_pins(emulated_gpu):
    assert emulated_gpu.run(CARD_MIB, with_a_pinned_segment) == (300, 20, 5)


def with_a_pile_in_a_segment():
    torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    pile = [torch.empty(12 * MIB, dtype=torch.uint8, device="cuda") for _ in range(9)]
    long_lived.unpin_segments(0)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() // MIB / len(pile)


def test_no_tensor_of_a_pile_moves_into_the_gap_that_another_has_left(emulated_gpu):
    assert emulated_gpu.run(CARD_MIB, with_a_pile_in_a_segment) == 12


def with_a_workspace_in_a_segment():
    matrix = torch.ones(64, 64, device="cuda")
    torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    torch.mm(matrix, matrix)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    long_lived.unpin_segments(0)
    return (before - torch.cuda.memory_reserved()) // MIB


def test_the_workspace_of_cublas_pins_no_segment(emulated_gpu):
    assert emulated_gpu.run(CARD_MIB, with_a_workspace_in_a_segment) == 300


def with_growing_images():
    import torchvision

    model, chance = torchvision.models.squeezenet1_1(num_classes=10).cuda(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(240):
        side = int(chance.uniform(96, 192) * (1 + step // 40 / 10))
        loss = model(torch.zeros(74, 3, side, side, device="cuda")).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_run_that_lives_on_flushes_in_its_backward_passes_seldom_overflows(emulated_gpu):
    assert emulated_gpu.survives(3000, with_growing_images)
    _, (summary,) = emulated_gpu.run(3000, under_net, with_growing_images)
    assert int(summary.split()[0]) <= 4 and "no smaller size is needed" in summary


def with_late_looks(text, size):
    """As on a busy machine: there is no history, and the first steps have no look of their own."""
    look = DeviceNet.look
    watch._SECONDS_BETWEEN_LOOKS = history._MOST_SHARE = history._REVIEW_SECONDS = 0
    history._HIDDEN_LOOKS = 2
    DeviceNet.look = lambda net, step, now: look(net, step, now) if step >= 45 else None
    run_text(text, size)


def test_outputs_that_keep_each_other_in_a_large_segment_do_not_overflow_for_ever(emulated_gpu):
    script = draw_script(2882)
    _, (summary,) = emulated_gpu.run(script.memory_mib, under_net, with_late_looks, script.text, 362)
    assert int(summary.split()[0]) <= 3 and "no smaller size is needed" in summary


def test_an_output_that_pins_a_segment_through_the_next_forward_pass_seldom_causes_an_overflow(emulated_gpu):
    drawn = draw_script(2049)
    assert (drawn.traits["loop"], drawn.traits["data"]) == ("accumulating", "padded loader")
    assert emulated_gpu.survives(drawn.memory_mib, run_text, drawn.text, 185)
    _, (summary,) = emulated_gpu.run(drawn.memory_mib, under_net, run_text, drawn.text, 185)
    overflowing, _, steps = summary.split()[:3]
    assert 0 < int(overflowing) <= 0.01 * int(steps)


def with_late_bank():
    held = {}

    def make_bank(step):
        if step == 3:
            held["bank"] = torch.arange(600 * MIB // 8).cuda()
            held["view"] = held["bank"][-10_000:]
            held["at first"] = in_host_memory()

    train([USUAL_LENGTH] * 2 + [100] * 4, between=make_bank)
    is_whole = torch.equal(held["view"].cpu(), torch.arange(600 * MIB // 8)[-10_000:])
    return held["at first"], in_host_memory(), is_whole, held["view"].data_ptr() - held["bank"].data_ptr()


def test_a_tensor_that_lives_long_is_moved_back_with_its_views(gpu):
    (at_first, at_last, is_whole, offset), _ = gpu.run(CARD_MIB, under_net, with_late_bank)
    assert at_first >= 600 * MIB and at_last == 0 and offset == 600 * MIB - 80_000
    assert is_whole or gpu.is_emulated  # which copies no large block within a device


def test_a_run_that_overflows_all_the_time_is_told_so_once(gpu):
    _, (first, constant, summary) = gpu.run(CARD_MIB, under_net, train, [loops.spike_length()] * 25)
    assert first.startswith("step 1 overflowed") and summary.startswith("25 of 25 steps")
    share = int(re.fullmatch(r"this run overflows all the time.* about (\d+)% of this one should fit.", constant)[1])
    assert gpu.survives(CARD_MIB, train, [loops.spike_length() * share // 100] * 3) and share > 60


def figures():
    train([100] * 3)
    return torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()


def test_a_run_with_no_spike_hears_nothing_and_sees_its_own_figures(gpu):
    assert gpu.run(CARD_MIB, under_net, figures) == (gpu.run(CARD_MIB, figures), [])


def tuning():
    torch.backends.cudnn.benchmark = True
    model = torch.nn.Conv2d(16, 16, 3, padding=1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.zeros(4, 16, 8, 8, device="cuda")).sum().backward()
    had_reserve = any(tuple(one["segment_pool_id"]) != (0, 0) for one in torch.cuda.memory_snapshot())
    optimizer.step()
    # As cudnn.benchmark does for a new shape.
    scratch = torch.cuda.caching_allocator_alloc(2500 * MIB)
    torch.cuda.caching_allocator_delete(scratch)
    torch.cuda.empty_cache()
    model(torch.zeros(4, 16, 8, 8, device="cuda")).sum().backward()
    optimizer.step()
    return had_reserve


def test_cudnn_picks_its_first_plans_without_the_reserve_and_its_scratch_is_no_overflow(gpu):
    assert gpu.run(CARD_MIB, under_net, tuning) == (False, [])


def hindered(how):
    def hinder(step):
        if step == 2 and how == "fraction":
            torch.cuda.set_per_process_memory_fraction(0.95)
        if step == 2 and how == "graph":
            with contextlib.suppress(AttributeError, TypeError):  # the hook comes first; the emulated GPU has no graphs
                torch.cuda.CUDAGraph.capture_begin(None)

    if how == "pinning":
        cuda_pools._PORTABLE_AND_MAPPED = object()  # the call raises
    if how == "fault":
        DeviceNet.look = lambda *_: 1 / 0
    if how == "splitting":
        cuda.set_allocator_settings("max_split_size_mb:128")
    train([500] * 5, between=hinder)
    return [one for one in torch.cuda.memory_snapshot() if tuple(one["segment_pool_id"]) != (0, 0)]


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("fraction", "memory fraction"),
        ("graph", "CUDA graphs"),
        ("pinning", "ArgumentError"),
        ("fault", "ZeroDivisionError"),
        ("splitting", "max_split_size_mb"),
    ],
)
def test_where_the_net_cannot_work_the_run_goes_on_without_it_and_says_so_once(gpu, how, reason):
    segments, (said,) = gpu.run(CARD_MIB, under_net, hindered, how)
    assert said.startswith(WITHOUT) and reason in said and segments == []


def with_own_history():
    train([100] * 2)
    torch.cuda.memory._record_memory_history("all", context=None)
    loops.plain()
    return sum(entry["action"] == "alloc" for entry in torch.cuda.memory._snapshot()["device_traces"][0])


def test_a_history_of_the_programs_own_is_left_whole(gpu):
    allocations, said = gpu.run(CARD_MIB, under_net, with_own_history)
    assert allocations > 15 * STEPS and "overflowed" in said[0]


def catching():
    def try_too_much(step):
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(100_000 * MIB, dtype=torch.uint8, device="cuda")

    train([100] * 3, between=try_too_much)


def test_an_error_that_is_caught_is_not_taken_for_the_runs_end(gpu):
    assert gpu.run(CARD_MIB, under_net, catching)[1] == []


def dying():
    with pytest.raises(torch.OutOfMemoryError):
        train([100, 100, 20 * USUAL_LENGTH])


def test_running_out_all_the_same_names_the_step_the_line_and_what_filled_the_memory(gpu):
    _, (said,) = gpu.run(CARD_MIB, under_net, dying)
    asked = 20 * USUAL_LENGTH * SIZE * loops.WIDTH * 4 / 2**30
    assert said.startswith(f"step 3 ran out of memory at {loops.__file__}:{FORWARD_LINE}, asking for {asked:.2f} GiB")
    assert all(part in said for part in ("weights 80 KiB", "optimizer state 160 KiB", "CUDA's context"))


def proof(fault):
    step = forced_overflow._step
    calls = []

    def differing():
        calls.append(None)
        numbers, address = step()
        return [*numbers, len(calls)], address

    if fault == "numbers":
        forced_overflow._step = differing
    if fault == "no overflow":
        torch.cuda.set_per_process_memory_fraction = lambda *_: None
    return reserve.obstacle(0) or forced_overflow.difference(0)


@pytest.mark.parametrize(("fault", "reason"), [("", ""), ("numbers", "other numbers"), ("no overflow", "not force")])
def test_the_check_forces_an_overflow_and_compares_the_numbers(gpu, fault, reason):
    found = gpu.run(CARD_MIB, proof, fault)
    assert reason in found and bool(found) == bool(fault)


def obstacle_with(variable, value):
    os.environ[variable] = value
    return reserve.obstacle(0)


def test_unified_memory_needs_no_reserve(emulated_gpu):
    assert "shares the host's" in emulated_gpu.run(CARD_MIB, obstacle_with, "EMULATED_GPU_INTEGRATED", "1")


def one_line():
    from batchfit.net import api

    api.prove = lambda *_: Proof(card_bytes=CARD_MIB * MIB)  # the real one has its test in test_run.py
    is_up = batchfit.outlive_spikes()
    loops.plain()
    data = [torch.zeros(USUAL_LENGTH, 8)] * 200
    options = {"step": lambda model, x: model(x).mean(), "isolation": "none", "progress": False}
    return is_up, batchfit.find_batch_size(loops.new_model().cuda(), data, **options).batch_size


def test_one_line_gives_the_net_and_a_later_search_is_not_fooled_by_it(gpu):
    is_up, size = gpu.run(CARD_MIB, one_line)
    assert is_up and 0.8 * SIZE < size < 1.15 * SIZE


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="host_reserve must be"):
        batchfit.outlive_spikes(host_reserve="lots")
    with pytest.raises(ValueError, match="host_reserve="):
        batchfit.outlive_spikes("8GiB")
    assert batchfit.outlive_spikes(host_reserve="0GiB") is False

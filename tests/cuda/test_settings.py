"""The allocator's settings, the cards and the ranks that the real run will have reach the trials."""

import os

import pytest
import torch
from torch import nn

import batchfit
from batchfit._compat import cuda
from batchfit.core import host
from batchfit.devices.backends import open_device
from batchfit.devices.base import DeviceSpec
from batchfit.runners.stations import local_devices
from benchmarks.data import Fixed
from tests.support.gpu import MIB


def search(check=None, model=None, **options):
    def step(model, batch):
        assert check is None or check()
        return model(batch[0]).sum()

    options = {"max_size": 2, "min_size": 2, "progress": False} | options
    return batchfit.find_batch_size(model or nn.Linear(8, 8), Fixed(64, 8), step=step, **options)


def budget_under_a_fraction_from_the_environment(isolation):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "per_process_memory_fraction:0.01"
    budget = search(isolation=isolation).budget_bytes
    torch.cuda.init()
    return budget / torch.cuda.mem_get_info()[1], torch.cuda.get_per_process_memory_fraction(0)


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_fraction_in_the_environment_is_the_budget_and_stays(gpu, isolation):
    assert gpu.run(8192, budget_under_a_fraction_from_the_environment, isolation) == pytest.approx([0.01] * 2, rel=1e-3)


def search_with_settings_made_in_code():
    def has_them():
        settings = cuda.allocator_settings()
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return settings["expandable_segments"] and settings["max_split_size"] == 64 * MIB and is_tf32

    cuda.set_allocator_settings("expandable_segments:True")
    cuda.set_allocator_settings("max_split_size_mb:64")  # the first stays in force, but leaves the text
    torch.backends.fp32_precision = "tf32"
    return search(has_them)


def test_settings_made_in_code_reach_the_worker_and_expandable_segments_are_declared_unchecked(gpu):
    result = gpu.run(2048, search_with_settings_made_in_code)
    assert result.validated
    assert any("no model of expandable_segments" in warning for warning in result.warnings)


def setting_the_variable_after_a_search():
    search()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
    return cuda.allocator_settings()["max_split_size"]


def test_a_search_does_not_fix_the_settings_of_a_caller_that_has_not_started_cuda(gpu):
    assert gpu.run(2048, setting_the_variable_after_a_search) == 64 * MIB


def collection_thresholds(own_fraction):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "garbage_collection_threshold:0.5,max_split_size_mb:64"
    torch.cuda.set_per_process_memory_fraction(own_fraction)
    seen = set()

    def note():
        settings = cuda.allocator_settings()
        seen.add((settings["garbage_collection_threshold"], settings["max_split_size"] // MIB))
        return True

    search(note, isolation="none")
    return seen, cuda.allocator_settings()["garbage_collection_threshold"]


@pytest.mark.parametrize(("own_fraction", "in_trials"), [(1.0, 0.0), (0.9, 0.5)])
def test_trials_collect_garbage_only_if_the_real_run_does(gpu, own_fraction, in_trials):
    assert gpu.run(2048, collection_thresholds, own_fraction) == ({(in_trials, 64)}, 0.5)


def search_with_an_expandable_segment_at_the_cap():
    """The request is within the cap. Its last page is not."""
    cuda.set_allocator_settings("expandable_segments:True")

    def fill():
        torch.cuda.empty_cache()
        return torch.empty(511 * MIB - torch.cuda.memory_reserved(), dtype=torch.uint8, device="cuda") is not None

    return search(fill, memory_limit=513 * MIB, margin=0.0, isolation="none")


def test_an_expandable_segment_may_pass_the_cap_by_its_last_page(gpu):
    assert gpu.run(2048, search_with_an_expandable_segment_at_the_cap).peak_bytes > 513 * MIB


def search_after_the_order_of_the_cards_has_changed():
    card = str(torch.cuda.get_device_properties(0).uuid)
    os.environ.update(EMULATED_GPU_MIXED="1", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    return search(lambda: str(torch.cuda.get_device_properties().uuid) == card, device="cuda:0").validated


def test_the_worker_uses_the_callers_card_whatever_its_index_there(emulated_gpu):
    assert emulated_gpu.run(2048, search_after_the_order_of_the_cards_has_changed)


@pytest.mark.parametrize(("named", "present", "used"), [(2, 4, [2, 3]), (0, 4, [0, 1]), (1, 2, [0, 1]), (0, 1, [0])])
def test_ranks_begin_at_the_named_card(monkeypatch, named, present, used):
    monkeypatch.setattr("batchfit.devices.cuda.CudaDevice.count", lambda: present)
    assert local_devices(f"cuda:{named}", 2) == [f"cuda:{index}" for index in used]


def alone_and_as_one_of_eight():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096))
    return search(model=model), search(model=model, world_size=8)


def test_more_ranks_than_cards_still_count_the_buckets_and_leave_room_for_nccl(gpu):
    alone, shared = gpu.run(4096, alone_and_as_one_of_eight)
    added = shared.trials[-1].tensor_peak_bytes - alone.trials[-1].tensor_peak_bytes
    assert added >= alone.memory.gradients_bytes
    assert alone.budget_bytes - shared.budget_bytes >= 512 * MIB
    assert any("1 of world_size=8" in warning and "NCCL's buffers" in warning for warning in shared.warnings)


def budget_on_unified_memory():
    os.environ["EMULATED_GPU_INTEGRATED"] = "1"
    os.environ["EMULATED_GPU_CONTEXT_BYTES"] = str(6000 * MIB)  # the driver's figure, with a full page cache
    host.available_bytes = lambda: 7000 * MIB
    return open_device(DeviceSpec("cuda:0")).budget_bytes()


def test_the_page_cache_is_free_on_unified_memory(emulated_gpu):
    assert emulated_gpu.run(8192, budget_on_unified_memory) == pytest.approx(6700 * MIB, rel=0.01)

"""How messages are classified. That these errors really occur is shown by the tests beside this one."""

import pytest
import torch

from batchfit.runners.merge import root_cause
from batchfit.runners.watchdog import Timeouts
from batchfit.trial.failures import classify, classify_death

KINDS = {
    ("out_of_memory", False): [
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUFFT_ALLOC_FAILED",
        "ncclUnhandledCudaError: Cuda failure 'out of memory'",
        "Failed to CUDA calloc 10 bytes",
        "HIP out of memory",
        "HIPBLAS_STATUS_ALLOC_FAILED",
        "XPU out of memory",
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "UR_RESULT_ERROR_OUT_OF_RESOURCES",
        "MPS backend out of memory",
        "Invalid buffer size: 20 GB",
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm",
        "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2.00G",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":995',
    ],
    ("out_of_memory", True): [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "CUDNN_STATUS_NOT_SUPPORTED",
        "GET was unable to find an engine",
        "CUSOLVER_STATUS_INTERNAL_ERROR",
        "CUDA driver error: device not ready",
        'INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"',
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "Expected mha_graph.execute(handle, variant_pack, workspace_ptr.get()).is_good() to be true",
    ],
    ("host_out_of_memory", False): [
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "DataLoader worker is killed by signal: Bus error. It is possible that the workers are out of shared memory",
        "Unexpected bus error encountered in worker",
        "unable to allocate shared memory(shm)",
    ],
    ("host_out_of_memory", True): [
        "could not create a primitive",
        "can't start new thread",
        "DataLoader worker (pid 1) is killed by signal: Killed",
        "DataLoader worker (pid(s) 1) exited unexpectedly",
    ],
    ("kernel_limit", False): [
        "Expected canUse32BitIndexMath(input) to be true",
        "input tensor must fit into 32-bit index math",
        "only supports output tensors with less than INT_MAX elements",
        "CUDA error: invalid configuration argument",
        "Efficient attention cannot produce valid seed and offset outputs",
        "Storage size calculation overflowed",
    ],
    ("kernel_limit", True): [
        "CUDA error: an illegal memory access was encountered",
        "value cannot be converted to type int32_t without overflow",
        "integer out of range",
        "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true",
        "Triton Error [CUDA]: invalid argument",
        "CUDA driver error: invalid argument",
    ],
    ("too_small", False): ["Expected more than 1 value per channel when training"],
    ("error", False): [
        "mat1 and mat2 shapes cannot be multiplied",
        "replay buffer is out of memory slots",
        "device-side assert triggered",
        "StatusCode.RESOURCE_EXHAUSTED: Quota exceeded for requests per minute",
        "RESOURCE_EXHAUSTED: Received message larger than max (5000000 vs. 4194304)",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in KINDS.items() for text in texts])
def test_messages(kind, text):
    failure = classify(RuntimeError(text), "cuda:0")
    assert (failure.outcome, failure.ambiguous) == kind


@pytest.mark.parametrize("link", ["__cause__", "__context__", "inner_exception"])
def test_wrapped_errors_are_seen_through(link):
    outer = ValueError("compilation failed")
    setattr(outer, link, torch.OutOfMemoryError("no text to match"))
    assert classify(outer, "cuda:0").outcome == "out_of_memory"


def test_the_processs_own_memory_is_the_devices_only_on_the_cpu():
    assert [classify(MemoryError(), device).outcome for device in ("cpu", "cuda:0")] == [
        "out_of_memory",
        "host_out_of_memory",
    ]
    assert classify_death(1, "libgomp: Thread creation failed", "cpu").outcome == "out_of_memory"


def test_a_lost_connection_is_only_a_symptom():
    lost = classify(RuntimeError("Connection closed by peer"), "cuda:0")
    cause = root_cause([lost, None, classify(torch.OutOfMemoryError("full"), "cuda:0")])
    assert (cause.outcome, cause.message) == ("out_of_memory", "Rank 2: OutOfMemoryError: full")


def test_the_default_timeout_follows_the_steps_seen_and_allows_for_compilation():
    timeouts = Timeouts()
    assert timeouts.silence_allowed(8, is_busy=False) == 900
    timeouts.learn(8, 0.01)
    assert timeouts.silence_allowed(16, is_busy=False) == 30
    timeouts.learn(16, 5.0)
    assert timeouts.silence_allowed(64, is_busy=False) == 200
    assert timeouts.silence_allowed(64, is_busy=True) == 3600

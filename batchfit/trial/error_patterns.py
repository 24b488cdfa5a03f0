"""What libraries say when a size is too large or too small. The first match wins."""

from batchfit.core.records import Outcome
from batchfit.report import messages

_DEVICE, _HOST, _KERNEL = Outcome.OUT_OF_MEMORY, Outcome.HOST_OUT_OF_MEMORY, Outcome.KERNEL_LIMIT

# Limits that no batch size cures, with the remedy.
INCURABLE = {
    r"requires more parameters \(\d+\) than supported \(limit \d+\)": messages.XLA_GRAPH_LIMIT,
    r"CacheLimitExceeded|RecompileLimitExceeded|FailOnRecompileLimitHit": messages.RECOMPILE_LIMIT,
}

# The process's own allocator: the device's memory on the CPU, the host's beside an accelerator.
HOST_ALLOCATOR = r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
HOST_ALLOCATOR_PERHAPS = (
    r"could not create a (primitive|memory)|can't start new thread|Thread creation failed|libgomp: Out of memory"
    r"|cannot allocate memory for thread-local data|failed to map segment from shared object"
)

CERTAIN = {
    r"Unexpected bus error|unable to allocate shared memory|out of shared memory": _HOST,
    r"unable to write to file </torch_": _HOST,
    r"(CUDA|HIP|XPU|MPS backend) (error: )?out of memory|(Cuda|HIP) failure( \d+)? 'out of memory'": _DEVICE,
    r"(CUBLAS|HIPBLAS|CUDNN|CUSPARSE|CUSOLVER)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|Failed to CUDA calloc": _DEVICE,
    r"HOST_ALLOCATION_FAILED|UR_RESULT_ERROR_OUT_OF_HOST_MEMORY": _HOST,
    r"_ALLOCATION_FAILED|UR_RESULT_ERROR_OUT_OF_(DEVICE_MEMORY|RESOURCES)|Invalid buffer size": _DEVICE,
    # gRPC has that code too, for a quota.
    r"RESOURCE_EXHAUSTED\b.*(memory|[Aa]llocat(e|ing)|\bOOM\b|\b(hbm|HBM)\b)": _DEVICE,
    # On MIG and Jetson, before torch 2.14: it fails as it describes its lack of memory.
    r"NVML_SUCCESS == .*INTERNAL ASSERT FAILED.*CUDACachingAllocator": _DEVICE,
    r"Ran out of memory in memory space hbm|Out of memory allocating \d+ bytes": _DEVICE,
    r"Triton Error \[\w+\]: out of memory": _DEVICE,
    r"canUse32BitIndexMath|32-bit index math|INT_MAX elements|invalid configuration argument": _KERNEL,
    r"Efficient attention cannot produce valid seed|Storage size calculation overflowed": _KERNEL,
    r"Expected more than 1 value per channel when training": Outcome.TOO_SMALL,
}

# These have other causes too: they bound a search only if a smaller size passes.
AMBIGUOUS = {
    r"CUDNN_STATUS_(INTERNAL_ERROR|NOT_SUPPORTED)|unable to find an engine|Unable to find a valid cuDNN": _DEVICE,
    r"CUSOLVER_STATUS_INTERNAL_ERROR|CUBLAS_STATUS_NOT_INITIALIZED|device not ready": _DEVICE,
    r"(?s)INTERNAL ASSERT FAILED.*CUDACachingAllocator": _DEVICE,
    r"CUDA driver error: out of memory|(CUDNN|CUBLAS)_STATUS_EXECUTION_FAILED|CUFFT_INTERNAL_ERROR": _DEVICE,
    r"mha_graph\.execute|mha_graph->execute": _DEVICE,
    r"cannot be converted to type int(32_t)? without overflow|integer out of range": _KERNEL,
    r"std::numeric_limits<int(32_t)?>::max\(\)|(Triton Error \[\w+\]|CUDA driver error): invalid argument": _KERNEL,
    r"is killed by signal|exited unexpectedly": _HOST,
    r"illegal memory access|illegal address|unspecified launch failure|misaligned address": _KERNEL,
}

# After these, every call on the device fails until the process ends.
RUINS_CONTEXT = (
    r"illegal memory access|illegal address|illegal instruction|device-side assert|launch failure|misaligned address"
)

# What a rank sees when another rank has failed.
PEER_FAILED = (
    r"Connection (closed|reset) by peer|[Cc]onnection (was )?closed|Broken pipe|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Timed out waiting \d+ms"
)

"""The buffer in which CUDA's thread blocks meet, when several of them share the terms of one sum.

A bias's gradient is such a sum, and its buffer can be a hundred MiB.
"""

import math
from collections.abc import Sequence

import torch

_DEVICE_THREADS = 108 * 2048  # an A100's; the buffer is smaller on most other cards
_BLOCK_THREADS, _WARP, _VECTOR = 512, 32, 4  # as in PyTorch's Reduce.cuh
_FEWEST_TERMS, _MOST_TERMS = 16, 256  # for each thread


def staging_bytes(tensor: torch.Tensor, dims: Sequence[int] | None) -> int:
    """Sums along the innermost axis take next to none."""
    axes = [axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1]
    summed = {dim % tensor.dim() for dim in dims or ()} if axes else set()
    if not summed or (innermost := min(axes, key=tensor.stride)) in summed or not tensor.numel():
        return 0
    terms = math.prod(tensor.shape[axis] for axis in summed)
    outputs = tensor.numel() // terms
    vector = math.gcd(_VECTOR, tensor.shape[innermost]) if tensor.stride(innermost) == 1 else 1
    threads = _BLOCK_THREADS // vector
    across, down = (min(threads, 1 << count.bit_length() - 1) for count in (outputs // vector, terms))
    height = min(down, threads // min(across, _WARP))
    width = min(across, threads // height)
    each = math.ceil(terms / height)
    blocks = math.ceil(outputs // vector / width)
    most_blocks = _DEVICE_THREADS // (width * height)
    if each < _MOST_TERMS or blocks > most_blocks:
        return 0
    sharers = max(min(math.ceil(most_blocks / blocks), math.ceil(each / _FEWEST_TERMS)), math.ceil(each / _MOST_TERMS))
    return max(4, tensor.element_size()) * outputs * sharers * width * vector if sharers > 1 else 0

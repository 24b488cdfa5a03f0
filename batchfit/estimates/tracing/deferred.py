"""Put off stacking a large batch on the host until its values are read. Mostly it only goes to the device."""

import torch
from torch.utils.data import get_worker_info

from batchfit._compat import dispatch
from batchfit.core.units import MIB

_ATTRIBUTE = "batchfit_samples"
_LEAST_BYTES = 16 * MIB  # no value of so large a tensor is followed on the device


def stack(samples: list[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    """Untouched memory, which costs nothing, or None if they are to be stacked now."""
    first = samples[0]
    if dim or not _is_plain(first) or first.nbytes * len(samples) <= _LEAST_BYTES:
        return None
    if get_worker_info():  # it sends the batch's memory on, without an operator
        return None
    kinds = {(one.shape, one.dtype) if _is_plain(one) and one.is_contiguous() else None for one in samples}
    if kinds != {(first.shape, first.dtype)}:
        return None
    batch = torch.empty(len(samples), *first.shape, dtype=first.dtype, device=first.device)
    setattr(batch.untyped_storage(), _ATTRIBUTE, list(samples))
    return batch


def fill(tensors: list[torch.Tensor]) -> None:
    """Before they are read or written."""
    for tensor in tensors:
        with dispatch.without_overrides():
            if _is_plain(tensor) and (samples := vars(storage := tensor.untyped_storage()).pop(_ATTRIBUTE, None)):
                with dispatch.outside_modes():
                    whole = torch.empty(0, dtype=samples[0].dtype, device=storage.device)
                    torch.stack(samples, out=whole.set_(storage).view(len(samples), *samples[0].shape))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized

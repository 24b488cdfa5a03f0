"""Move the caller's tensors off the accelerator for the length of a search, and back."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.optim import Optimizer

from batchfit._compat.tensors import storage_id
from batchfit.core.errors import ModelLeftOnHostError
from batchfit.data import batches
from batchfit.report.text import first_line


def training_tensors(owned: Iterable[object]) -> list[torch.Tensor]:
    """Weights, buffers, gradients and optimizer state: what every trial makes anew."""
    found: list[torch.Tensor] = []
    for item in owned:
        if isinstance(item, torch.nn.Module):
            found += [*item.parameters(), *item.buffers(), *(p.grad for p in item.parameters() if p.grad is not None)]
        elif isinstance(item, Optimizer):
            found += batches.tensors(list(item.state.values()))
    return found


@contextlib.contextmanager
def offloaded(tensors: Iterable[torch.Tensor]) -> Iterator[dict[int, torch.UntypedStorage]]:
    """Empty each storage in place, so that every view and reference is intact once it is filled again.

    Yields the host copies by storage id.
    """
    views: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.device.type in ("cuda", "xpu") and tensor.untyped_storage().resizable():
            views.setdefault(storage_id(tensor.untyped_storage()), []).append(tensor)
    copies: dict[int, torch.UntypedStorage] = {}
    try:
        for key, (tensor, *_) in views.items():
            copies[key] = tensor.untyped_storage().cpu()
            tensor.untyped_storage().resize_(0)
        yield copies
    finally:
        _put_back(views, copies)


def host_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _put_back(views: dict[int, list[torch.Tensor]], copies: dict[int, torch.UntypedStorage]) -> None:
    """All of them or, since a model on two devices runs on neither, none."""
    storages = {key: views[key][0].untyped_storage() for key in copies}
    try:
        for key, copy in copies.items():
            storages[key].resize_(copy.nbytes())
            storages[key].copy_(copy)
    except RuntimeError as error:
        for key, copy in copies.items():
            for tensor in views[key]:
                tensor.data = host_view(tensor, copy)
        device = next(iter(storages.values())).device
        storages.clear()
        raise ModelLeftOnHostError(
            f"{device} could not take the model back after the search ({first_line(str(error))}). Its weights, "
            "gradients and optimizer state are whole, and are now on the CPU. Once there is room, move them with "
            "model.to(device) and optimizer.load_state_dict(optimizer.state_dict())."
        ) from None

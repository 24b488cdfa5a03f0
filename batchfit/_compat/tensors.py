"""Private parts of tensors and storages."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_unflatten

__all__ = ["tree_unflatten"]

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def storage_id(storage: torch.UntypedStorage) -> int:
    """The same for every view, even while the storage is empty."""
    return int(storage._cdata)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sparse tensor, coalesced or not, those that it holds."""
    return tensor._values() if tensor.is_sparse else tensor


def stored_count(sparse: torch.Tensor) -> int:
    return sparse._nnz()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, this rank's shard."""
    return getattr(tensor, "_local_tensor", tensor)


def hooks_of(tensor: torch.Tensor) -> dict[str, list[Callable[..., object]]]:
    """By the method that registers them."""
    held = {
        "register_hook": tensor._backward_hooks,
        "register_post_accumulate_grad_hook": tensor._post_accumulate_grad_hooks,
    }
    return {method: list(hooks.values()) for method, hooks in held.items() if hooks}


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def stands_alone(tensor: torch.Tensor) -> bool:
    """Contiguous, and the base of no view."""
    return tensor._use_count() == 1 and tensor.is_contiguous()  # type: ignore[attr-defined]

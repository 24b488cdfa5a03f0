"""Name what holds a pile."""

import gc
from collections import deque
from types import ModuleType

import torch

from batchfit.data import batches

_LEAST_ITEMS = 4  # a shorter list is more likely a batch than a pile


def largest_holder(device_kind: str) -> str:
    """The attribute or global with the longest list of device tensors, such as ``BinaryAUROC.preds``; or nothing."""

    def held_bytes(items: list[object] | deque[object]) -> int:
        last = [tensor for tensor in batches.tensors(items[-1]) if tensor.device.type == device_kind]
        return len(items) * batches.bytes_of(tensor for tensor in last if type(tensor) is torch.Tensor)

    lists = [item for item in gc.get_objects() if type(item) in (list, deque) and len(item) >= _LEAST_ITEMS]
    lists = [items for items in lists if type(items[-1]) in (torch.Tensor, tuple, dict)]
    if (pile := max(lists, key=held_bytes, default=None)) is None or not held_bytes(pile):
        return ""
    for referrer in gc.get_referrers(pile):
        names = referrer if type(referrer) is dict else getattr(referrer, "__dict__", {})
        if name := next((key for key, value in names.items() if value is pile and isinstance(key, str)), None):
            owners = (one for one in (referrer, *gc.get_referrers(names)) if getattr(one, "__dict__", None) is names)
            owner = next((one for one in owners if not isinstance(one, ModuleType)), None)
            return name if owner is None else f"{type(owner).__name__}.{name}"
    return ""

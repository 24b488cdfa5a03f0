"""Name what holds a pile."""

import gc
from collections import deque
from collections.abc import Iterator
from types import ModuleType

import torch

from batchfit.data import batches

_LEAST_ITEMS = 4  # a shorter list is more likely a batch than a pile
_DEEPEST = 4


def largest_holder(device_kind: str) -> str:
    """The attribute or global with the longest list of device tensors, such as ``BinaryAUROC.preds``; or nothing."""

    def held_bytes(items: list[object] | deque[object]) -> int:
        last = [tensor for tensor in _tensors_in(tuple(items)[-1:]) if tensor.device.type == device_kind]
        return len(items) * batches.bytes_of(last)

    lists = [item for item in gc.get_objects() if type(item) in (list, deque) and len(item) >= _LEAST_ITEMS]
    if (pile := max(lists, key=held_bytes, default=None)) is None or not held_bytes(pile):
        return ""
    for referrer in gc.get_referrers(pile):
        names = referrer if type(referrer) is dict else getattr(referrer, "__dict__", {})
        if name := next((key for key, value in list(names.items()) if value is pile and isinstance(key, str)), None):
            owners = (one for one in (referrer, *gc.get_referrers(names)) if getattr(one, "__dict__", None) is names)
            owner = next((one for one in owners if not isinstance(one, ModuleType)), None)
            return name if owner is None else f"{type(owner).__name__}.{name}"
    return ""


def _tensors_in(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    """Any list of the process comes here, so only plain containers are read, each at once: threads change them."""
    if type(value) is torch.Tensor:
        yield value
    elif depth < _DEEPEST and issubclass(type(value), (dict, list, tuple)):
        for item in gc.get_referents(value):
            yield from _tensors_in(item, depth + 1)

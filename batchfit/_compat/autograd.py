"""Private parts of the autograd graph's nodes. Nothing here unpacks a saved tensor, which could recompute it."""

from typing import Any

import torch


def result_shapes(node: Any) -> list[tuple[int, ...]]:
    """Of what the node's operation returned in the forward pass."""
    return [() if result.is_nested_tensor else tuple(result.shape) for result in node._input_metadata]


def saved_axis(node: Any) -> int | None:
    """The axis that an operation such as softmax or roll ran along, if there is just one."""
    axes = node._saved_dims if hasattr(node, "_saved_dims") else node._saved_dim
    axes = axes if isinstance(axes, tuple) else (axes,)
    return (axes[0] + (1 << 63)) % (1 << 64) - (1 << 63) if len(axes) == 1 else None  # it is stored unsigned


def saved_shapes(function_node: Any) -> list[tuple[int, ...]]:
    """Of what a custom or compiled function has kept for backward. Older versions of torch do not show it."""
    kept = (getattr(saved, "data", None) for saved in function_node._raw_saved_tensors)
    return [tuple(tensor.shape) if isinstance(tensor, torch.Tensor) and not tensor.is_nested else () for tensor in kept]

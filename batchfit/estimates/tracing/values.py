"""Compute on the host what is small and follows from the batch alone: masks, lengths, positions and counters."""

from typing import Any

import torch

from batchfit._compat.dispatch import Operator
from batchfit.core.units import MIB
from batchfit.estimates.tracing import deferred
from batchfit.estimates.tracing.memory import block_of, is_meta
from batchfit.estimates.tracing.shapes import layout_of, mapped, tensors_in, traits_of

HOST = torch.device("cpu")
# That are really computed; masks and indices decide shapes more often.
_MOST_FLOAT_BYTES, _MOST_OTHER_BYTES = MIB, 16 * MIB


def is_known(tensor: torch.Tensor) -> bool:
    """Weights count as unknown even where they are there, since training changes them."""
    if not is_meta(tensor):
        return not isinstance(tensor, torch.nn.Parameter)
    return (block := block_of(tensor)) is not None and block.values is not None


def is_data(tensor: torch.Tensor) -> bool:
    return block.is_data if (block := block_of(tensor)) else tensor.dim() > 0


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a known tensor's values."""
    if (block := block_of(tensor)) is None:
        deferred.fill([tensor])
        return tensor
    assert block.values is not None
    empty = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return empty.set_(block.values, tensor.storage_offset(), tensor.shape, tensor.stride())


def run_on_host(operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    named = {**named, "device": HOST} if "device" in named else named
    if traits_of(operator).reads_shape_only:
        like = arguments[0]
        shape = () if operator.overloadpacket.__name__.startswith("new_") else like.shape
        arguments = (torch.empty(shape, dtype=like.dtype, device=HOST), *arguments[1:])
    return operator(*mapped(on_host, arguments), **mapped(on_host, named))


def remember(tensor: torch.Tensor, values: torch.Tensor, from_data: bool) -> None:
    if block := block_of(tensor):
        block.values = layout_of(tensor).empty(HOST).copy_(values).untyped_storage()
        block.is_data = from_data


def follow(operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any], results: list[torch.Tensor]) -> None:
    """Gives ``results``, which are new or were written to, their values if those can be known."""
    traits = traits_of(operator)
    inputs = [] if traits.reads_shape_only else tensors_in((*arguments, *named.values()))
    # Optimizers' state begins as zeros like the weights, and is not worth computing.
    is_wanted = not (traits.reads_shape_only and results and results[0].is_floating_point() and results[0].dim())
    blocks = [block for result in results if (block := block_of(result))]
    if is_wanted and not traits.is_random and all(map(is_known, inputs)) and all(map(_is_small, results)):
        try:
            computed = run_on_host(operator, arguments, named)
            from_data = any(map(is_data, inputs))
            if traits.written:
                for block in blocks:
                    block.is_data |= from_data
            else:
                for result, values in zip(results, tensors_in([computed]), strict=True):
                    remember(result, values, from_data)
            return
        except (RuntimeError, IndexError, ValueError):  # the host lacks some kernels
            pass
    for block in blocks:
        block.values = block.most = None


def _is_small(tensor: torch.Tensor) -> bool:
    most = _MOST_FLOAT_BYTES if tensor.is_floating_point() or tensor.is_complex() else _MOST_OTHER_BYTES
    return tensor.numel() * tensor.element_size() <= most

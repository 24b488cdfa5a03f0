"""Operators that PyTorch builds from other kernels on CUDA than on other devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from batchfit._compat import dispatch, operators
from batchfit._compat.dispatch import Operator
from batchfit.estimates.tracing import attention, recurrent
from batchfit.estimates.tracing.memory import block_of
from batchfit.estimates.tracing.shapes import META
from batchfit.estimates.tracing.tracing import Tracing

aten = torch.ops.aten
Tensor = torch.Tensor
_COMPOSITE = "CompositeImplicitAutograd"


def install(tracer: Tracing, library: torch.library.Library) -> None:
    """Above autograd, which must save what CUDA's kernels save."""
    for operator, composite in _COMPOSITES.items():
        library.impl(operator, partial(composite, tracer), "AutogradMeta")


@cache
def is_composite(operator: Operator) -> bool:
    return dispatch.has_kernel(operator.name(), _COMPOSITE) and not dispatch.has_kernel(operator.name(), "CPU")


def run_composite(tracer: Tracing, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if composite := _COMPOSITES.get(operator):
        return composite(tracer, *arguments, **named)
    return dispatch.run_kernel(operator, _COMPOSITE, *arguments, **named)


def _dropout(_: Tracing, values: Tensor, share: float, trains: bool) -> Tensor:
    """The fused kernel keeps a mask of bytes, where the others keep one of floats."""
    if trains and 0 < share < 1 and values.numel():
        return aten.native_dropout(values, share, True)[0]
    return dispatch.run_kernel(aten.dropout.default, _COMPOSITE, values, share, trains)


def _linear(_: Tracing, values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch adds the bias in place, except under a dispatch mode."""
    if bias is not None and values.dim() > 2 and not values.is_contiguous():
        return (values @ weight.t()).add_(bias)
    return dispatch.run_kernel(aten.linear.default, _COMPOSITE, values, weight, bias)


def _softmax(kernel: Operator, _: Tracing, values: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """From float16 to float32, it makes no copy of its input."""
    if values.dtype is torch.float16 and dtype is torch.float32:
        return kernel(values, dim, True)
    return kernel(values.to(dtype or values.dtype), dim, False)


class _FusedRmsNorm(torch.autograd.Function):
    """It saves the input and a number for each row, where the plain formula saves float32 copies."""

    @staticmethod
    def forward(context: Any, values: Tensor, axes: int, weight: Tensor | None) -> Tensor:
        values = values.contiguous()
        output = torch.empty_like(values)
        context.save_for_backward(values, weight, values.new_empty(values.shape[:-axes], dtype=torch.float32))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, _ = context.saved_tensors
        of_values, _, of_weight = context.needs_input_grad
        gradient = gradient.contiguous()
        return torch.empty_like(values) if of_values else None, None, torch.empty_like(weight) if of_weight else None


def _rms_norm(_: Tracing, values: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    if operators.fused_rms_norm is None or (weight is not None and weight.dtype is not values.dtype):
        return dispatch.run_kernel(aten.rms_norm.default, _COMPOSITE, values, shape, weight, eps)
    return _FusedRmsNorm.apply(values, len(shape), weight)


_RECURRENT = [form for layer in recurrent.GATES for form in (layer.input, layer.data)]
_COMPOSITES: dict[Operator, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: attention.attend,
    aten.softmax.int: partial(_softmax, operators.softmax),
    aten.log_softmax.int: partial(_softmax, operators.log_softmax),
    aten.rms_norm.default: _rms_norm,
    **{operator: partial(recurrent.run_layers, operator) for operator in _RECURRENT},
}


def _made_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(tracer: Tracing, _: Operator, *arguments: Any) -> Any:
        with tracer:
            return function(*arguments)

    return rule


def _pack(tracer: Tracing, operator: Operator, *arguments: Any) -> Any:
    """It needs the lengths' values, which are on the host."""
    with tracer:
        return dispatch.run_kernel(operator, "CompositeExplicitAutograd", *arguments)


def _grouped_mm(tracer: Tracing, _: Operator, left: Tensor, right: Tensor, ends: Any = None, *rest: Any) -> Tensor:
    """The meta kernel takes only bfloat16. CUDA's takes any dtype."""
    groups = {(2, 2): (0 if ends is None else len(ends),), (3, 3): left.shape[:1]}.get((left.dim(), right.dim()), ())
    return tracer.placed(torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype, device=META))


def _ctc_loss(tracer: Tracing, _: Operator, scores: Tensor, targets: Tensor, *rest: Any) -> Any:
    """It keeps a number for each frame and each place in the longest target."""
    frames, size = scores.shape[:2]
    if targets.dim() > 1:
        longest = targets.shape[1]
    else:  # they are joined end to end
        block = block_of(rest[1])
        longest = min(len(targets), block.most if block and block.most is not None else len(targets))
    made = (size,), (size, frames, 2 * longest + 1)
    return tracer.placed(tuple(torch.empty(shape, dtype=scores.dtype, device=META) for shape in made))


def _ctc_loss_backward(tracer: Tracing, _: Operator, gradient: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    table = rest[4]  # of the forward pass
    held = [tracer.memory.new_block(table.nbytes)]  # the same, backwards
    gradient = tracer.placed(torch.empty(scores.shape, dtype=scores.dtype, device=META))
    blanks_bytes = table.nbytes // table.shape[-1] * (table.shape[-1] // 2 + 1)
    held += [tracer.memory.new_block(blanks_bytes) for _ in range(2)]  # their sum at the blanks, and its exponentials
    return gradient


def _embedding(position: int, tracer: Tracing, operator: Operator, weight: Tensor, *arguments: Any) -> Any:
    """``position`` is that of ``sparse``."""
    if weight.requires_grad and any(arguments[position : position + 1]):
        tracer.reads.refuse("calls an embedding with sparse=True, and a trace has no sparse tensors")
    return tracer.run(operator, (weight, *arguments), {})


# Below autograd.
RULES: dict[Operator, Callable[..., Any]] = {
    operators.encoder_layer: _made_of(attention.encoder_layer),
    operators.multi_head_attention: _made_of(attention.multi_head_attention),
    operators.is_left_aligned: lambda *_: False,  # so the padded batch runs, which bounds the nested one
    operators.pack_sequences: _pack,
    operators.grouped_mm: _grouped_mm,
    operators.ctc_loss: _ctc_loss,
    operators.ctc_loss_backward: _ctc_loss_backward,
    aten.embedding.default: partial(_embedding, 3),
    operators.embedding_bag: partial(_embedding, 4),
}

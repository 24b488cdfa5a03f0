"""Operators whose result, or its shape, depends on values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from batchfit._compat import operators
from batchfit._compat.dispatch import Operator
from batchfit.estimates.tracing import values
from batchfit.estimates.tracing.memory import block_of
from batchfit.estimates.tracing.shapes import META, mapped, tensors_in
from batchfit.estimates.tracing.tracing import Tracing
from batchfit.report import estimates as prose
from batchfit.report.estimates import Read

aten = torch.ops.aten
# Far apart, so that most thresholds lie between them.
_STAND_INS = {True: (1e-6, 1e2), False: (1, 2)}


def stand_in(tracer: Tracing, dtype: torch.dtype) -> float:
    """For a plain number, which cannot show how it is used. A second run with another must allocate the same."""
    return _STAND_INS[dtype.is_floating_point or dtype.is_complex][tracer.reads.note(Read.NUMBER)]


def _read_scalar(tracer: Tracing, operator: Operator, tensor: torch.Tensor) -> object:
    if values.is_known(tensor):
        value = values.on_host(tensor).item()
        if values.is_data(tensor):
            if isinstance(value, bool):
                return tracer.reads.branch(value)
            tracer.reads.note(Read.DATA)
        return value
    if tensor.dtype is torch.bool:
        return tracer.reads.branch()
    if (block := block_of(tensor)) and block.most is not None:
        return 0 if tracer.reads.note(Read.COUNT) else block.most
    return stand_in(tracer, tensor.dtype)


def _compare(tracer: Tracing, operator: Operator, *arguments: Any, **named: Any) -> bool:
    if not all(map(values.is_known, tensors := tensors_in(arguments))):
        return (operator is not aten.equal.default or tensors[0].shape == tensors[1].shape) and tracer.reads.branch()
    value = values.run_on_host(operator, arguments, named)
    return tracer.reads.branch(value) if any(map(values.is_data, tensors)) else value


def _sum(tracer: Tracing, operator: Operator, tensor: torch.Tensor, *arguments: Any, **named: Any) -> torch.Tensor:
    total = tracer.run(operator, (tensor, *arguments), named)
    if tensor.dtype is torch.bool and (block := block_of(total)):
        block.most = tensor.numel() // max(1, total.numel())
    return total


def _exactly(tracer: Tracing, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    from_data = any(map(values.is_data, tensors_in(arguments)))

    def placed(computed: torch.Tensor) -> torch.Tensor:
        tracer.memory.place(tensor := torch.empty_like(computed, device=META))
        values.remember(tensor, computed, from_data)
        return tensor

    return mapped(placed, values.run_on_host(operator, arguments, named))


def _bounded(largest: Callable[..., Any]) -> Callable[..., Any]:
    """Another batch may select more than this one does, so only constants are selected from exactly."""

    def rule(tracer: Tracing, operator: Operator, tensor: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        if not values.is_known(tensor):
            tracer.reads.note(Read.MASK)
        elif not values.is_data(tensor) or tracer.reads.note(Read.DATA_MASK):
            return _exactly(tracer, operator, (tensor, *arguments), named)
        return tracer.placed(largest(tensor, *arguments, **named))

    return rule


def _longs(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.long, device=META)


def _all_unique(tensor: torch.Tensor, inverse: bool, counts: bool, dim: int | None) -> tuple[torch.Tensor, ...]:
    shape = (tensor.numel(),) if dim is None else tensor.shape
    length = shape[dim or 0]
    positions = tensor.shape if dim is None else (tensor.shape[dim],)
    found = torch.empty(shape, dtype=tensor.dtype, device=META)
    return found, _longs(*positions) if inverse else _longs(0), _longs(length * counts)


def _unique(tensor: torch.Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> object:
    return _all_unique(tensor, inverse, counts, None)


def _unique_along(
    tensor: torch.Tensor, dim: int, _: bool = True, inverse: bool = False, counts: bool = False
) -> object:
    return _all_unique(tensor, inverse, counts, dim)


def _unique_runs(tensor: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> object:
    return _all_unique(tensor, inverse, counts, dim)


def _positions(tracer: Tracing, indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """As on CUDA, a mask becomes the positions that it selects."""
    found: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0
        found += tracer.dispatch(aten.nonzero.default, (index,), {}).unbind(1) if is_mask else [index]
    return found


def _index(tracer: Tracing, operator: Operator, tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> Any:
    return tracer.run(operator, (tensor, _positions(tracer, indices)), {})


def _masked_select(tracer: Tracing, operator: Operator, tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    shape = torch.broadcast_shapes(tensor.shape, mask.shape) or (1,)
    return _index(tracer, aten.index.Tensor, tensor.expand(shape), [mask.expand(shape)])


def _needing_values(tracer: Tracing, operator: Operator, tensor: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    if named.get("output_size") is not None:
        return tracer.run(operator, (tensor, *arguments), named)
    if not all(map(values.is_known, tensors_in((tensor, *arguments)))):
        tracer.reads.refuse(prose.SHAPE_FROM_VALUES.format(operator=operator.overloadpacket.__name__))
    if values.is_data(tensor):
        tracer.reads.note(Read.DATA)
    return _exactly(tracer, operator, (tensor, *arguments), named)


def _bincount(tracer: Tracing, operator: Operator, tensor: torch.Tensor, weights: Any = None, least: int = 0) -> Any:
    if not least or all(map(values.is_known, tensors_in((tensor, weights)))):
        return _needing_values(tracer, operator, tensor, weights, least)
    tracer.reads.note(Read.BINS)
    return tracer.placed(_longs(least) if weights is None else torch.empty(least, dtype=weights.dtype, device=META))


def _absorbing(answer: bool) -> Callable[..., Any]:
    """``x | True`` is known whatever x is, and so is ``x & False``. That is how a loop's greatest length ends it."""

    def rule(tracer: Tracing, operator: Operator, *operands: torch.Tensor) -> Any:
        result = tracer.run(operator, operands, {})
        if not values.is_known(result) and (result.dtype is torch.bool or not answer):
            for operand in filter(values.is_known, operands):
                if not values.is_data(operand) and bool((values.on_host(operand).bool() == answer).all()):
                    values.remember(result, torch.tensor(answer, device=values.HOST), from_data=False)
        return result

    return rule


def suppress_boxes(tracer: Tracing, _: Operator, boxes: torch.Tensor, *rest: Any) -> Any:
    """torchvision's ``nms``. It compares all pairs of boxes, at a bit for each."""
    tracer.reads.note(Read.MASK)
    pairs = tracer.memory.new_block(len(boxes) * math.ceil(len(boxes) / 64) * 8)
    kept = tracer.placed(_longs(len(boxes)))
    del pairs
    return kept


def _no_overflow(tracer: Tracing, operator: Operator, *arguments: Any) -> Any:
    """``GradScaler`` then reads the zero that it put there, and skips no step."""
    return arguments[0] if operator is operators.update_scale else None


RULES: dict[Operator, Callable[..., Any]] = {
    operators.read_scalar: _read_scalar,
    aten.equal.default: _compare,
    aten.allclose.default: _compare,
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.nonzero.default: _bounded(lambda tensor: _longs(tensor.dim(), math.prod(tensor.shape)).t()),
    operators.unique: _bounded(_unique),
    aten.unique_dim.default: _bounded(_unique_along),
    aten.unique_consecutive.default: _bounded(_unique_runs),
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    aten.repeat_interleave.Tensor: _needing_values,
    aten.bincount.default: _bincount,
    **dict.fromkeys((aten.bitwise_or.Tensor, aten.logical_or.default), _absorbing(True)),
    **dict.fromkeys((aten.bitwise_and.Tensor, aten.logical_and.default), _absorbing(False)),
    operators.check_overflow: _no_overflow,
    operators.update_scale: _no_overflow,
}

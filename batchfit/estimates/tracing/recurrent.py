"""cuDNN's fused recurrent layers. Their buffers' sizes are not published, so they are taken to hold every gate."""

from __future__ import annotations

import math
from typing import Any

import torch

from batchfit._compat.dispatch import Operator
from batchfit.estimates.tracing.tracing import Tracing
from batchfit.report import estimates as prose

aten = torch.ops.aten
Tensor = torch.Tensor
GATES = {aten.lstm: 4, aten.gru: 3, aten.rnn_tanh: 1, aten.rnn_relu: 1}
_KEPT_BESIDE_GATES = 3  # the cell, the layer's output, and that after dropout


def run_layers(operator: Operator, tracer: Tracing, values: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    tracer.warnings[prose.RECURRENT] = None
    layer = operator.overloadpacket
    states, weights, _, _, _, _, is_bidirectional = arguments[operator is layer.data :][:7]
    states = [states] if isinstance(states, Tensor) else states
    if torch.is_autocast_enabled("cuda") and values.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
        values = values.to(dtype)
        states = [s.to(dtype) for s in states]
        weights = [w.to(dtype) for w in weights]
    if values.shape[-1] != weights[0].shape[-1]:
        raise RuntimeError(f"The recurrent layer takes {weights[0].shape[-1]} features, and got {values.shape[-1]}.")
    sizes = GATES[layer], 1 + is_bidirectional, len(states), torch.is_grad_enabled()
    return _Fused.apply(sizes, values.contiguous(), *states, *weights)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sizes: tuple[int, int, int, bool], values: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        gates, directions, state_count, trains = sizes
        states = rest[:state_count]
        output = values.new_empty(*values.shape[:-1], directions * states[0].shape[-1])
        last_states = [torch.empty_like(state) for state in states]
        units = math.prod(values.shape[:-1]) * states[-1].shape[-1]  # of one layer, in one direction
        context.workspace_count = units * directions * (gates + 1)
        workspace = values.new_empty(context.workspace_count)
        reserve = values.new_empty(units * len(states[0]) * (gates + _KEPT_BESIDE_GATES) if trains else 0)
        context.save_for_backward(output, reserve, values, *rest)
        del workspace
        return output, *last_states

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        output, _reserve, *inputs = context.saved_tensors
        workspace = output.new_empty(context.workspace_count)
        gradients = [torch.empty_like(one) for one in inputs]
        del workspace
        return None, *gradients

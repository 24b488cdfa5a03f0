"""CUDA's autocast, for meta tensors. PyTorch's own casts only those that are really on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from batchfit._compat import dispatch
from batchfit._compat.dispatch import Operator
from batchfit.estimates.tracing.memory import is_meta
from batchfit.estimates.tracing.shapes import mapped, tensors_in

# The dispatcher lists the operators that autocast handles. Those that are not named here run in float32.
_LOWER = (
    "addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d "
    "conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose cudnn_rnn einsum gru_cell "
    "linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell "
    "scaled_dot_product_attention scaled_dot_product_flash_attention thnn_fused_gru_cell thnn_fused_lstm_cell"
)
_FLOAT32_RESULT = "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum"
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
_REFUSED = "binary_cross_entropy"  # PyTorch's own kernel raises the error


class Autocast:
    def __init__(self) -> None:
        self._weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with its copy, until autocast ends

    def install(self, library: torch.library.Library) -> None:
        policies = {_LOWER: self._lower, _FLOAT32_RESULT: self._float32_result, _WIDEST: self._widest}
        by_name = {name: policy for names, policy in policies.items() for name in names.split()}
        for full_name in dispatch.operator_names():
            space, _, overloaded = full_name.partition("::")
            name, _, overload = overloaded.partition(".")
            if space == "aten" and name != _REFUSED and dispatch.has_kernel(full_name, "AutocastCUDA"):
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                policy = by_name.get(name.lstrip("_"), self._float32)
                library.impl(operator, partial(_run, policy, operator), "AutocastCUDA")
        dispatch.include_cuda_autocast()

    def clear_cache(self) -> None:
        self._weights.clear()

    def _lower(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self._in(torch.get_autocast_dtype("cuda"), operator, arguments, named)

    def _float32(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self._in(torch.float32, operator, arguments, named)

    def _widest(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        has_float32 = any(_is_eligible(tensor) and tensor.dtype is torch.float32 for tensor in tensors_in(arguments))
        return (self._float32 if has_float32 else self._lower)(operator, arguments, named)

    def _float32_result(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        has_dtype = named.get("dtype") or any(isinstance(argument, torch.dtype) for argument in arguments)
        if _is_eligible(arguments[0]) and not has_dtype:
            named = {**named, "dtype": torch.float32}
        return operator(*arguments, **named)

    def _in(self, dtype: torch.dtype, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        # Last to first, as the compiler of PyTorch's builds evaluates them. The order decides which blocks they get.
        cast = mapped(partial(self._cast, dtype), arguments[::-1])[::-1]
        return operator(*cast, **mapped(partial(self._cast, dtype), named))

    def _cast(self, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_eligible(tensor) or tensor.dtype is dtype:
            return tensor
        is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not is_weight or dispatch.is_view(tensor) or not torch.is_autocast_cache_enabled():
            return tensor.to(dtype)
        if id(tensor) not in self._weights:
            with torch.enable_grad():  # a copy that was made under no_grad may be used outside it
                self._weights[id(tensor)] = tensor, tensor.to(dtype)
        return self._weights[id(tensor)][1]


def _run(policy: Callable[..., Any], operator: Operator, *arguments: Any, **named: Any) -> Any:
    with dispatch.below_autocast():
        return policy(operator, arguments, named)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return is_meta(tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64

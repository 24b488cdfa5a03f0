"""Keep DistributedDataParallel out of the parts, and synchronise once when every rank has finished.

If the last part did the synchronising, as is usual, running out of memory in its backward pass would leave some
buckets reduced and the other ranks waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from batchfit._compat.training import forward_through, rebuild_buckets
from batchfit.core.errors import BatchFitError


@contextlib.contextmanager
def synchronised_after(model: DistributedDataParallel, device: torch.device) -> Iterator[None]:
    if not model.require_backward_grad_sync:  # inside the user's own no_sync
        yield
        return
    # A forward pass would broadcast the buffers, and a rank that redoes one would do so alone.
    model.require_forward_param_sync = False
    rebuild_buckets(model)  # DDP does this once, early, and it is a collective too
    try:
        with model.no_sync():
            yield
    except Exception:
        _any_rank_failed(model, device, failed=True)
        raise
    if _any_rank_failed(model, device, failed=False):
        raise BatchFitError("Another rank failed on this batch; its own error gives the cause.")
    _reduce_gradients(model)


def _any_rank_failed(model: DistributedDataParallel, device: torch.device, failed: bool) -> bool:
    on_host = "gloo" in dist.get_backend(model.process_group)
    votes = torch.tensor([int(failed)], device="cpu" if on_host else device)
    dist.all_reduce(votes, group=model.process_group)
    return bool(votes.item())


def _reduce_gradients(model: DistributedDataParallel) -> None:
    """Through DDP's own reducer, with its buckets and communication hooks, by a pass that computes nothing."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if model.find_unused_parameters:
        trained = [parameter for parameter in trained if parameter.grad is not None] or trained[:1]
    model.require_forward_param_sync = True
    forward_through(model, lambda: _Touch.apply(*trained)).backward()


class _Touch(torch.autograd.Function):
    """Reaches each parameter's gradient hooks without adding to its gradient."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: object) -> tuple[None, ...]:
        return (None,) * context.count

"""Private parts of ``torch.distributed``, for a process that stands for one rank of several."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def join_absent_ranks(world_size: int) -> None:
    """Collectives then return at once, and change nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    # It compares values that no other rank has sent.
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_: None
    forward = DistributedDataParallel.forward

    @functools.wraps(forward)
    def forward_with_hook(model: DistributedDataParallel, *arguments: Any, **named: Any) -> Any:
        """The absent ranks' sum has no result, which DDP needs. A hook of the user's own comes first."""
        if not model._comm_hooks:
            model.register_comm_hook(None, _own_gradients)
        return forward(model, *arguments, **named)

    DistributedDataParallel.forward = forward_with_hook  # type: ignore[assignment]


def _own_gradients(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    result: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    result.set_result(bucket.buffer())
    return result

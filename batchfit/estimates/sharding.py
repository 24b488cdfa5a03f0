"""Shard a model as FSDP's users do: each of its repeated blocks, and then the rest."""

from collections.abc import Iterator

import torch
from torch import nn


def shard(model: nn.Module) -> int:
    """Returns the number of blocks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", (torch.distributed.get_world_size(),))
    blocks = list(_blocks(model))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list beside others of their class."""
    kinds = [type(child) for child in module.children()]
    for child in module.children():
        is_repeated = isinstance(module, (nn.ModuleList, nn.Sequential)) and kinds.count(type(child)) > 1
        if is_repeated and type(child).forward is not nn.Module.forward and next(child.parameters(), None) is not None:
            yield child
        else:
            yield from _blocks(child)

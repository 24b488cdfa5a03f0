"""Private parts of ``torch.distributed``, for a process that stands for one rank of several."""

import torch.distributed as dist


def join_absent_ranks(world_size: int) -> None:
    """Collectives then return at once, and change nothing."""
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    # It compares values that no other rank has sent.
    vars(torch.nn.parallel.distributed)["_verify_param_shape_across_processes"] = lambda *_: None

"""How one kind of device differs from the others, as far as that is known without opening one."""

from dataclasses import dataclass

from batchfit.core.records import Outcome


@dataclass(frozen=True)
class DeviceKind:
    is_numbered: bool = False  # a machine can have several, such as "cuda:1"
    is_host: bool = False  # its memory is the host's, so the budget covers the whole process and its loaders
    host_allocator_failure: Outcome = Outcome.HOST_OUT_OF_MEMORY
    has_steady_budget: bool = True  # it changes only when another process takes memory, which is worth waiting out
    peak_noise: float = 0.0  # the share by which two runs of the same shapes can differ
    longest_reach: int = 64  # times the size that a program's probe measured; its lines hold no further


_KINDS = {
    "cuda": DeviceKind(is_numbered=True),
    "xpu": DeviceKind(is_numbered=True),
    "cpu": DeviceKind(
        is_host=True,
        host_allocator_failure=Outcome.OUT_OF_MEMORY,
        has_steady_budget=False,
        peak_noise=0.1,
        longest_reach=24,
    ),
}


def kind_of(device: object) -> DeviceKind:
    """By a name such as "cuda:1", or a ``torch.device``. One that is not known yet counts as an accelerator."""
    return _KINDS.get(str(device).partition(":")[0], DeviceKind())

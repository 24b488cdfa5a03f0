"""What CUDA reads once, as it starts. A new process reads it anew, and can find something else."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from batchfit._compat import cuda
from batchfit.core.allocator_variables import ALLOCATOR_VARIABLE, settings_in_environment
from batchfit.core.forks import Fork
from batchfit.devices import cuda_driver

# In place of the caller's, for advice. No variable would do: a caller that has started CUDA hands on what it read then.
allocator_to_try: ContextVar[str] = ContextVar("allocator_to_try", default="")


@dataclass(frozen=True)
class CudaSettings:
    """Each is None where a new process would get it right by itself."""

    allocator: str | None = None
    visible_devices: str | None = None

    @classmethod
    def capture(cls) -> "CudaSettings":
        if not (torch.version.hip or (torch.version.cuda and cuda_driver.is_installed())):
            return cls()
        has_settled = torch.cuda.is_initialized() or sys.platform != "linux"
        allocator = allocator_to_try.get() or (_changed_allocator() if has_settled else _changed_allocator_in_a_fork())
        return cls(allocator or None, _moved_cards())

    def apply(self) -> None:
        """Before anything starts CUDA."""
        if self.visible_devices:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_devices
        if self.allocator:
            cuda.set_allocator_settings(self.allocator)


def without_garbage_collection(text: str) -> str:
    return re.sub(r"garbage_collection_threshold\s*:[^,]*,?", "", text).rstrip(", ")


def _changed_allocator() -> str:
    settings = cuda.allocator_settings()
    text = settings[ALLOCATOR_VARIABLE]
    is_expandable = settings["expandable_segments"]
    from_environment = settings_in_environment()
    if text == from_environment and is_expandable == ("expandable_segments:true" in text.replace(" ", "").lower()):
        return ""
    return f"{text},expandable_segments:{is_expandable}".lstrip(",")


def _changed_allocator_in_a_fork() -> str:
    """Reading the settings fixes them, and the user may yet want to set the variable."""

    def read() -> Iterator[str]:
        yield _changed_allocator()

    with contextlib.closing(Fork(read())) as fork, contextlib.suppress(EOFError):
        return str(fork.receive())
    return ""


def _moved_cards() -> str | None:
    """Lightning, for one, sets CUDA_DEVICE_ORDER after CUDA has started."""
    if not torch.cuda.is_initialized() or torch.version.hip:
        return None
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    ours = [str(card.uuid) for card in cards]
    # A MIG instance is chosen by its own UUID, which no order changes.
    if any("MIG" in card.name for card in cards) or ours == cuda_driver.cards_of_a_new_process():
        return None
    return ",".join(f"GPU-{name}" for name in ours)

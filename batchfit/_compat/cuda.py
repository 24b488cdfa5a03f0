"""Private parts of ``torch.cuda``."""

from collections.abc import Callable
from typing import Any

import torch


def count_by_nvml() -> int:
    """Negative where NVML cannot tell."""
    return int(torch.cuda._device_count_nvml())


def has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def call_on_init(function: Callable[[], None]) -> None:
    torch.cuda._lazy_call(function)


def forked_after_init() -> bool:
    """Whether this process is a fork of one that had started a GPU's driver, and so cannot use it."""
    return bool(torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork())


def is_recording_history() -> bool:
    return bool(torch._C._cuda_isHistoryEnabled())


def record_history(most_entries: int) -> None:
    torch.cuda.memory._record_memory_history("all", context=None, max_entries=most_entries)


def stop_history(index: int) -> list[dict[str, Any]]:
    entries = torch.cuda.memory._snapshot()["device_traces"][index]
    torch.cuda.memory._record_memory_history(None)
    return list(entries)


def allocator_settings() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])


def set_allocator_settings(text: str) -> None:
    """Those that the text leaves out go back to their defaults, except for ``expandable_segments``."""
    (getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings)(text)


def new_dropout_state(index: int) -> torch.Tensor:
    """A buffer like the one that cuDNN's RNNs keep."""
    return torch._cudnn_init_dropout_state(0.5, True, 0, dtype=torch.uint8, device=torch.device("cuda", index))

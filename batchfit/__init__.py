"""Find a PyTorch batch size that survives the whole real run."""

import importlib
from typing import TYPE_CHECKING, Any

from batchfit.api import find_batch_size
from batchfit.errors import BatchFitError, DoesNotFitError, WorkloadError
from batchfit.plan import plan_batches
from batchfit.records import Plan, Trial
from batchfit.result import Result

if TYPE_CHECKING:
    from batchfit.accumulator import Accumulator
    from batchfit.isolation.call import run_isolated
    from batchfit.sweeps.api import preflight
    from batchfit.sweeps.report import Preflight

__version__ = "0.1.0"
__all__ = [
    "Accumulator",
    "BatchFitError",
    "DoesNotFitError",
    "Plan",
    "Preflight",
    "Result",
    "Trial",
    "WorkloadError",
    "find_batch_size",
    "plan_batches",
    "preflight",
    "run_isolated",
]

# Imported on first use, so that ``import batchfit`` stays quick and free of torch.
_LAZY = {
    "Accumulator": "batchfit.accumulator",
    "Preflight": "batchfit.sweeps.report",
    "preflight": "batchfit.sweeps.api",
    "run_isolated": "batchfit.isolation.call",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("lightning", "huggingface"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

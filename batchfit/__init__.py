"""Find a PyTorch batch size that survives the whole real run."""

from batchfit.api import find_batch_size
from batchfit.errors import BatchFitError, DoesNotFitError, WorkloadError
from batchfit.plan import plan_batches
from batchfit.records import Plan, Trial
from batchfit.result import Result

__version__ = "0.1.0"
__all__ = [
    "BatchFitError",
    "DoesNotFitError",
    "Plan",
    "Result",
    "Trial",
    "WorkloadError",
    "find_batch_size",
    "plan_batches",
]

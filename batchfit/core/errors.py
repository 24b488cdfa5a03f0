"""The errors that batchfit raises on purpose."""

from collections.abc import Sequence

from batchfit.core.records import Trial


class BatchFitError(Exception):
    """Base of every error raised on purpose. ``trials`` holds what had run by then."""

    def __init__(self, message: str, trials: Sequence[Trial] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


class InputError(BatchFitError, ValueError, TypeError):
    """An argument or a file is wrong, in value or in type."""


class DoesNotFitError(BatchFitError, RuntimeError):
    """Even the smallest size runs out of memory."""


class WorkloadError(BatchFitError, RuntimeError):
    """The user's code failed for a reason that no batch size cures. ``traceback`` is the original one, as text."""

    def __init__(self, message: str, trials: Sequence[Trial] = (), traceback: str = "") -> None:
        super().__init__(f"{message}\n\n{traceback.rstrip()}" if traceback else message, trials)
        self.traceback = traceback


class CannotSendError(BatchFitError, RuntimeError):
    """Part of the workload cannot be sent to a worker process."""


class ModelLeftOnHostError(BatchFitError, RuntimeError):
    """The device had no room to take the caller's tensors back. ``result`` is the search's, if it had one."""

    result: object = None

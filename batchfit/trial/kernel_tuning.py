"""Make Inductor tune new kernels in a trial as it will in the real run."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from batchfit._compat import dynamo
from batchfit.recording.recording import Recording


@contextlib.contextmanager
def tuning_anew(recording: Recording) -> Iterator[None]:
    """It tunes on copies, for which it allows itself the run's peak so far. The recorder keeps resetting that."""

    def since_the_start(since_the_reset: Callable[..., int], *arguments: object, **named: object) -> int:
        return max(since_the_reset(*arguments, **named), recording.tensor_peak_bytes or 0)

    with contextlib.ExitStack() as patches:
        patches.enter_context(dynamo.without_tuning_cache())  # the real run may not find what an earlier trial left
        for api in (torch.cuda, torch.accelerator):
            if peak := getattr(api, "max_memory_allocated", None):
                patches.enter_context(mock.patch.object(api, "max_memory_allocated", partial(since_the_start, peak)))
        yield

"""A workload's whole run as a program."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

from batchfit.programs.command import ACCUMULATION, SIZE, Command
from batchfit.programs.python_call import command_calling
from batchfit.runners.sent_workload import SentWorkload
from batchfit.trial.workload import RealRun


@contextlib.contextmanager
def command_for(sent: SentWorkload, least_steps: int) -> Iterator[Command]:
    handles = (sent.handle,) if isinstance(sent.handle, int) else ()
    with tempfile.TemporaryDirectory(prefix="bf-") as folder:
        yield command_calling(partial(_run, sent, least_steps), (SIZE, ACCUMULATION), folder, handles)


def _run(sent: SentWorkload, least_steps: int, size: str, accumulation_steps: str) -> None:
    tracer = sys.gettrace()
    sys.settrace(None)  # it would only slow the imports
    with sent.loaded() as workload:
        sys.settrace(tracer)
        workload.run_whole(RealRun(int(size), int(accumulation_steps), torch.device(sent.device_name), least_steps))

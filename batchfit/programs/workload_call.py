"""A workload's whole run as a program. This module is the command that loads the workload and runs it."""

import contextlib
import linecache
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from batchfit.programs.command import ACCUMULATION, SIZE, Command
from batchfit.runners.process.interpreter import import_path
from batchfit.runners.sent_workload import SentWorkload
from batchfit.trial.workload import RealRun

_START = "import pickle, sys; sys.path[:], call = pickle.loads(open(sys.argv[1], 'rb').read()); pickle.loads(call)()"


@contextlib.contextmanager
def command_for(sent: SentWorkload, least_steps: int) -> Iterator[Command]:
    # A notebook's cells are in no file.
    cells = {name: entry for name, entry in linecache.cache.items() if not os.path.exists(name) and len(entry) == 4}
    with tempfile.TemporaryDirectory(prefix="bf-") as folder:
        file = Path(folder, "call")
        file.write_bytes(
            pickle.dumps((import_path(), pickle.dumps(partial(_call, sent, least_steps, sys.argv, cells))))
        )
        handles = (sent.handle,) if isinstance(sent.handle, int) else ()
        yield Command((sys.executable, "-c", _START, str(file), SIZE, ACCUMULATION), handles)


def _call(sent: SentWorkload, least_steps: int, arguments: list[str], cells: dict[str, Any]) -> None:
    size, accumulation_steps = map(int, sys.argv[2:])
    sys.argv[:] = arguments
    linecache.cache.update(cells)
    tracer = sys.gettrace()
    sys.settrace(None)  # it would only slow the imports
    with sent.loaded() as workload:
        sys.settrace(tracer)
        workload.run_whole(RealRun(size, accumulation_steps, torch.device(sent.device_name), least_steps))

"""What every worker does before any of the user's code runs."""

import contextlib
import importlib
import os
import tempfile

from batchfit._compat import DYNAMO
from batchfit.protection import guard
from batchfit.protection.overlay import Overlay, OverlaySpec
from batchfit.runners.pickling.code import ModuleFiles, adopt_callers_code
from batchfit.runners.process.child import importing


def guard_files(spec: OverlaySpec, scratch: str) -> Overlay:
    """Temporary files go with the worker."""
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    overlay = guard.guard_process(spec)
    overlay.allow(scratch)
    return overlay


def import_callers_modules(files: ModuleFiles) -> None:
    adopt_callers_code(files)
    with importing():
        for name in (DYNAMO, *files):
            with contextlib.suppress(Exception):  # loading the workload will report it, if it matters
                importlib.import_module(name)

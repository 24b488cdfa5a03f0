"""What every worker does before any of the user's code runs."""

import contextlib
import importlib

from batchfit._compat import DYNAMO
from batchfit.core.collecting import importing
from batchfit.runners.pickling.code import ModuleFiles, adopt_callers_code


def import_callers_modules(files: ModuleFiles) -> None:
    adopt_callers_code(files)
    with importing():
        for name in (DYNAMO, *files):
            with contextlib.suppress(Exception):  # loading the workload will report it, if it matters
                importlib.import_module(name)

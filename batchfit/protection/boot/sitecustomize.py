"""Python imports this as it starts, in every interpreter of a trial."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folders: list[str]) -> None:
    if (spec := importlib.machinery.PathFinder.find_spec(name, folders)) and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _boot() -> None:
    try:
        # The caller's batchfit, whatever version this environment has: the two exchange pickles.
        _load("batchfit", [os.path.normpath(os.path.join(_HERE, *[os.pardir] * 3))])
        importlib.import_module(os.environ["BATCHFIT_START"]).start()
    except BaseException:
        # Python would go on, and the program would run for real.
        traceback.print_exc()
        os._exit(70)
    _load("sitecustomize", [folder for folder in sys.path if os.path.abspath(folder) != _HERE])


if __name__ == "sitecustomize":
    _boot()

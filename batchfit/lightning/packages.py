"""The Lightning packages that are installed. A user may have ``lightning``, ``pytorch_lightning`` or both."""

import importlib
import importlib.util
from types import ModuleType

from batchfit.core.extras import missing_extra

_OLDEST = (2, 4)


def _supported() -> list[ModuleType]:
    names = (
        name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
    )
    versions = {name: importlib.import_module(name.split(".")[0]).__version__ for name in names}
    recent = [name for name, version in versions.items() if tuple(map(int, version.split(".")[:2])) >= _OLDEST]
    if not recent:
        found = ", ".join(f"{name} is {version}" for name, version in versions.items()) or "it is not installed"
        raise missing_extra("lightning", f"Lightning 2.4 or later; {found}")
    return list(map(importlib.import_module, recent))


_PACKAGES = _supported()


def classes_named(module: str, name: str) -> list[type]:
    """One from each package, so that either package's Trainer takes a subclass for its own."""
    return [getattr(importlib.import_module(f"{package.__name__}.{module}"), name) for package in _PACKAGES]

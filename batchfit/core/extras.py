"""Optional packages, which fail on use and name their install command."""

import importlib
from types import ModuleType

from batchfit.core.errors import BatchFitError


class MissingExtraError(BatchFitError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, str(error)) from None


def missing_extra(extra: str, cause: str) -> MissingExtraError:
    return MissingExtraError(
        f'This needs batchfit\'s "{extra}" extra ({cause}). In batchfit\'s folder, run: pip install ".[{extra}]"'
    )

"""Optional packages, which fail on use and name their install command."""

from __future__ import annotations

import importlib
from typing import Any

from batchfit.errors import BatchFitError


class MissingExtraError(BatchFitError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs batchfit\'s "{extra}" extra ({error}). In batchfit\'s folder, run: pip install ".[{extra}]"'
        ) from None

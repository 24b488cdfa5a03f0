"""Drop-in replacements for Lightning's ``Tuner`` and ``BatchSizeFinder``."""

from batchfit.lightning import packages  # noqa: F401  # first, as it says what is missing
from batchfit.lightning.callback import BatchSizeFinder
from batchfit.lightning.tuner import Tuner

__all__ = ["BatchSizeFinder", "Tuner"]

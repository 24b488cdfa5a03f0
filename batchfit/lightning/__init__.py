"""Drop-in replacements for Lightning's ``Tuner`` and ``BatchSizeFinder``."""

from batchfit.lightning.callback import BatchSizeFinder
from batchfit.lightning.tuner import Tuner

__all__ = ["BatchSizeFinder", "Tuner"]

"""Optuna's distributions. Whoever made one has the package, so nothing is imported."""

from typing import Any

from batchfit.core.errors import InputError
from batchfit.sweeps.space import Parameter, Path, choice, interval


def recognises(value: object) -> bool:
    return any(kind.__module__ == "optuna.distributions" for kind in type(value).__mro__)


def translate(path: Path, distribution: Any) -> Parameter:
    if hasattr(distribution, "choices"):
        return choice(path, distribution.choices)
    if not hasattr(distribution, "low"):
        raise InputError(f"{'.'.join(path)}: {type(distribution).__name__} is not a known Optuna distribution.")
    return interval(path, distribution.low, distribution.high, distribution.step, distribution.log)

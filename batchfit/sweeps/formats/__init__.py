"""Recognise a sweep's format, and translate it."""

import os
from collections.abc import Mapping
from pathlib import Path as FilePath

from batchfit.core.errors import InputError
from batchfit.sweeps.document import MOST_DEPTH, read_document
from batchfit.sweeps.formats import hydra, optuna, ray, wandb
from batchfit.sweeps.space import Parameter, Path, SweepSpace, choice


def read_space(source: object) -> SweepSpace:
    if not isinstance(source, (str, os.PathLike)):
        return _translate(source)
    try:
        return _translate(read_document(FilePath(source)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _translate(given: object) -> SweepSpace:
    if type(given).__module__.startswith("omegaconf"):
        given = hydra.plain(given)
    if isinstance(given, list) and given and all(isinstance(item, str) and "=" in item for item in given):
        parameters = hydra.from_overrides(given)
    elif not isinstance(given, Mapping) or not given:
        raise InputError("the space must be a mapping, such as a W&B sweep with its `parameters`.")
    elif _holds_objects(given):
        parameters = _from_objects(given, ())
    elif "parameters" in given:
        parameters = wandb.from_sweep(given)
    elif "hydra" in given or "hydra.sweeper.params" in given:
        parameters = hydra.from_config(given)
    elif any(map(wandb.is_parameter, given.values())):
        parameters = wandb.from_parameters(given, ())
    elif hydra.looks_like_params(given):
        parameters = hydra.from_overrides([f"{key}={value}" for key, value in given.items()])
    else:
        raise InputError(
            "found neither `parameters` (W&B), `hydra.sweeper.params`, Optuna distributions nor Ray Tune domains "
            f"among the keys {', '.join(map(str, list(given)[:8]))}."
        )
    return SweepSpace(parameters)


def _holds_objects(given: object, depth: int = 0) -> bool:
    if depth > MOST_DEPTH:
        raise InputError(f"the space is nested deeper than the limit of {MOST_DEPTH} levels.")
    if optuna.recognises(given) or ray.recognises(given):
        return True
    return isinstance(given, Mapping) and any(_holds_objects(value, depth + 1) for value in given.values())


def _from_objects(given: Mapping[object, object], prefix: Path) -> list[Parameter]:
    parameters = []
    for key, value in given.items():
        path = (*prefix, str(key))
        if optuna.recognises(value):
            parameters.append(optuna.translate(path, value))
        elif ray.recognises(value):
            parameters.append(ray.translate(path, value))
        elif isinstance(value, Mapping) and _holds_objects(value):
            parameters += _from_objects(value, path)
        elif isinstance(value, (list, tuple)) and any(map(_holds_objects, value)):
            raise InputError(f"{'.'.join(path)} is a list of distributions. Give each its own key.")
        else:
            parameters.append(choice(path, [value]))
    return parameters

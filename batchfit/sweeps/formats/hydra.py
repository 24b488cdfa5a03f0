"""Hydra's sweeper parameters, read by Hydra's own parser."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchfit._compat.hydra import choices_of
from batchfit.core.errors import InputError
from batchfit.core.extras import require
from batchfit.sweeps.document import unquoted
from batchfit.sweeps.space import Parameter, choice, interval


def plain(config: object) -> object:
    return require("omegaconf", "hydra").OmegaConf.to_container(config)


def looks_like_params(given: Mapping[object, object]) -> bool:
    return any(isinstance(value, str) and re.search(r",|^\w+\(.*\)$", value) for value in given.values())


def from_config(config: Mapping[str, object]) -> list[Parameter]:
    """The file's own values come along as constants, under dotted keys."""
    flat = dict(_flattened(config, ""))
    prefix = "hydra.sweeper.params."
    overrides = [
        f"{key.removeprefix(prefix)}={_as_text(value)}" for key, value in flat.items() if key.startswith(prefix)
    ]
    if not overrides:
        raise InputError("hydra.sweeper.params is missing or empty. Was the indentation lost?")
    swept = from_overrides(overrides)
    taken = {"hydra", "defaults", *(parameter.name for parameter in swept)}
    constants = {
        key: value for key, value in flat.items() if not any(f"{key}.".startswith(f"{name}.") for name in taken)
    }
    return [*swept, *(choice((key,), [unquoted(value)]) for key, value in constants.items())]


def from_overrides(overrides: Sequence[str]) -> list[Parameter]:
    parser = require("hydra.core.override_parser.overrides_parser", "hydra").OverridesParser.create()
    parameters: dict[str, Parameter] = {}
    for text in overrides:
        try:
            override = parser.parse_override(text)
        except Exception as error:
            raise InputError(f"Hydra cannot parse {text!r}: {str(error).splitlines()[0]}") from None
        if (key := override.key_or_group) in parameters:
            raise InputError(f"{key} is given twice.")
        parameters[key] = _parameter(key, override)
    return list(parameters.values())


def _parameter(key: str, override: Any) -> Parameter:
    value = override.value()
    if not override.is_sweep_override():
        return choice((key,), [value])
    if override.is_range_sweep():
        count = math.ceil((value.stop - value.start) / value.step - 1e-9) if value.step else 0
        if count < 1:
            raise InputError(f"{key}: range({value.start}, {value.stop}, {value.step}) is empty.")
        low, high = sorted((value.start, value.start + (count - 1) * value.step))
        return interval((key,), low, high, abs(value.step))
    if override.is_interval_sweep():
        log = "log" in value.tags
        if value.start > value.end or (log and value.start <= 0):
            raise InputError(f"{key}: the interval's start ({value.start}) is above its end, or not positive for log.")
        return interval((key,), value.start, value.end, 1 if isinstance(value.start, int) else None, log)
    if not hasattr(value, "list"):
        raise InputError(f"{key}: glob() depends on the application's config groups. List them with choice().")
    return choice((key,), choices_of(override))


def _flattened(config: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_text(value: object) -> str:
    return "null" if value is None else str(value)

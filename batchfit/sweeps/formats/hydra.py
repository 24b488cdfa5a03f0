"""Hydra's sweeper parameters, read by Hydra's own parser."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from batchfit._compat.hydra import choices_of
from batchfit.core.errors import InputError
from batchfit.core.extras import require
from batchfit.sweeps.space import Parameter, choice, interval


def plain(config: object) -> Any:
    return require("omegaconf", "hydra").OmegaConf.to_container(config)


def looks_like_params(given: Mapping[object, object]) -> bool:
    return any(isinstance(value, str) and re.search(r",|^\w+\(.*\)$", value) for value in given.values())


def from_overrides(overrides: Sequence[str]) -> list[Parameter]:
    return [parameter(override) for override in parsed(overrides)]


def parsed(overrides: Sequence[str]) -> list[Any]:
    parser = require("hydra.core.override_parser.overrides_parser", "hydra").OverridesParser.create()
    found: dict[str, Any] = {}
    for text in overrides:
        try:
            override = parser.parse_override(text)
        except Exception as error:
            raise InputError(f"Hydra cannot parse {text!r}: {str(error).splitlines()[0]}") from None
        if (name := name_of(override)) in found:
            raise InputError(f"{name} is given twice.")
        found[name] = override
    return list(found.values())


def name_of(override: Any) -> str:
    return override.get_key_element().lstrip("+~")


def parameter(override: Any, group_options: list[str] | None = None) -> Parameter:
    key = name_of(override)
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
    if hasattr(value, "list"):
        return choice((key,), choices_of(override))
    if group_options is None:
        raise InputError(f"{key}: glob() needs a config group of that name. Give the config's file, or use choice().")
    return choice((key,), value.filter(group_options))

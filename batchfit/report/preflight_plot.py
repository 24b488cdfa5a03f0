"""Lay out one plot of memory against a parameter. Positions are shares of an axis, from 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from batchfit.core.schema import config_key
from batchfit.core.sweep_records import Checked, Verdict, is_number, value_of
from batchfit.core.units import GIB, MIB, format_bytes
from batchfit.report.preflight_text import show

_ABOVE_THE_SCALE = 1.14
_AXIS_LETTERS = 32  # how many fit along the axis
_SLANTED_LETTERS = 12
_MOST_SLANTED = 14
_MOST_OWN_TICKS = 5  # up to this many, the values themselves label an axis
_LOG_RATIO = 50


@dataclass(frozen=True)
class Plot:
    label: str
    unit: str
    levels: list[tuple[str, float]]
    budget: float
    ticks: list[tuple[str, str, float]]  # as shown, in full, and where
    is_slanted: bool
    points: list[tuple[float, float, Verdict, str]]


def plot_of(name: str, configs: Sequence[Checked]) -> Plot | None:
    """With no name, the configurations are in their order."""
    drawn = [(number, checked, needed) for number, checked in enumerate(configs, 1) if (needed := _needed(checked))]
    figures = [needed for _, _, needed in drawn if math.isfinite(needed)]
    if not figures:
        return None
    budget = max(checked.budget_bytes or 0 for checked in configs)
    most = max(budget, *figures)
    unit, unit_bytes = ("GiB", GIB) if most >= GIB else ("MiB", MIB)
    step = _round_step(most / unit_bytes / 4)
    count = math.ceil(most / unit_bytes / step)
    top = count * step * unit_bytes

    values = [value_of(checked.config, name) if name else number for number, checked, _ in drawn]
    is_numeric = all(map(is_number, values))
    shares = _number_shares(values) if is_numeric else _choice_shares(values)
    labelled = sorted(dict(zip(shares, map(show, values), strict=True)).items())
    if is_numeric and len(labelled) > _MOST_OWN_TICKS and not _is_logarithmic(values):
        labelled[1:-1] = _round_ticks(min(values), max(values))
    is_slanted = not is_numeric and max(len(label) + 1 for _, label in labelled) * len(labelled) > _AXIS_LETTERS
    if is_slanted:
        ticks = [(_shortened(label), label, at) for at, label in labelled[:: math.ceil(len(labelled) / _MOST_SLANTED)]]
    else:
        ticks = [(label, label, at) for at, label in _apart(labelled)]
    points = [
        (at, needed / top if math.isfinite(needed) else _ABOVE_THE_SCALE, checked.verdict, _title(checked, needed))
        for at, (_, checked, needed) in zip(shares, drawn, strict=True)
    ]
    label = (name or "configuration") + (" (log scale)" if is_numeric and _is_logarithmic(values) else "")
    levels = [(f"{index * step:g}", index / count) for index in range(count + 1)]
    return Plot(label, unit, levels, budget / top, ticks, is_slanted, points)


def _needed(checked: Checked) -> float | None:
    if checked.verdict is Verdict.FAILED:
        return math.inf
    return checked.bytes_at((checked.batch_size or 1) / (checked.plan.world_size if checked.plan else 1))


def _title(checked: Checked, needed: float) -> str:
    return f"{format_bytes(int(needed)) if math.isfinite(needed) else checked.verdict}: {config_key(checked.config)}"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _round_ticks(low: float, high: float) -> list[tuple[float, str]]:
    step = _round_step((high - low) / 5)
    values = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return [((value - low) / (high - low), f"{value:g}") for value in values]


def _is_logarithmic(values: Sequence[float]) -> bool:
    """Where a linear axis would crowd most values into its first tenth."""
    low = min(values)
    high = max(values)
    distinct = set(values)
    return 0 < low * _LOG_RATIO < high and sum(value < high / 10 for value in distinct) > len(distinct) / 2


def _number_shares(values: Sequence[float]) -> list[float]:
    scaled = list(map(math.log, values)) if _is_logarithmic(values) else values
    low = min(scaled)
    high = max(scaled)
    return [(value - low) / (high - low) if high > low else 0.5 for value in scaled]


def _choice_shares(values: Sequence[object]) -> list[float]:
    choices = list(dict.fromkeys(map(repr, values)))
    return [(choices.index(repr(value)) + 0.5) / len(choices) for value in values]


def _apart(labelled: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Both ends, and those between them that touch no other."""
    kept = list(dict.fromkeys([labelled[0], labelled[-1]]))
    for at, label in labelled[1:-1]:
        if all(abs(at - other) * _AXIS_LETTERS >= (len(label) + len(text)) / 2 + 0.99 for other, text in kept):
            kept.append((at, label))
    return kept


def _shortened(label: str) -> str:
    """Long names, such as those of models, often differ only at one end."""
    return label if len(label) <= _SLANTED_LETTERS else f"{label[:4]}…{label[5 - _SLANTED_LETTERS :]}"

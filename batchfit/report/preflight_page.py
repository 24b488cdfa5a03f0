"""A pre-flight report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jinja2

from batchfit.core.schema import config_key
from batchfit.core.sweep_records import Checked, Verdict, is_number, value_of
from batchfit.core.units import GIB, format_bytes
from batchfit.report.preflight_text import config_rows, headline, moving_effects, show, summary_rows

if TYPE_CHECKING:
    from batchfit.report.preflight import Preflight


def render_page(report: Preflight) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("batchfit.report", "."), autoescape=True, trim_blocks=True)
    header, *rows = config_rows(report)
    names = [effect.parameter for effect in moving_effects(report)] or [""]
    return pages.get_template("preflight.html").render(
        headline=headline(report),
        summary=summary_rows(report),
        warnings=report.warnings,
        plots=filter(None, (_plot(name, report.configs) for name in names)),
        header=header,
        rows=zip(report.configs, rows, strict=True),
        config_key=config_key,
        format_bytes=format_bytes,
        GIB=GIB,
    )


def _plot(name: str, configs: Sequence[Checked]) -> dict[str, object] | None:
    """Positions along the axis are shares, from 0 to 1. With no name, the configurations are in their order."""
    values, points = [], []
    for number, checked in enumerate(configs, start=1):
        needed = checked.bytes_at((checked.batch_size or 1) / (checked.plan.world_size if checked.plan else 1))
        if checked.verdict is not Verdict.INVALID and needed is not None:
            values.append(value_of(checked.config, name) if name else number)
            points.append((needed, checked))
    if not points:
        return None
    if all(map(is_number, values)):
        low, high = min(values), max(values)
        shares = [(value - low) / (high - low) if high > low else 0.5 for value in values]
        ticks = {show(low): min(shares), show(high): max(shares)}
    else:
        labels = list(dict.fromkeys(map(show, values)))
        ticks = {label: (index + 0.5) / len(labels) for index, label in enumerate(labels)}
        shares = [ticks[show(value)] for value in values]
    budget = max(checked.budget_bytes or 0 for checked in configs)
    most = max(budget, 1, *(needed for needed, _ in points if math.isfinite(needed)))
    placed = zip(shares, points, strict=True)
    return {"label": name or "configuration", "ticks": ticks, "budget": budget, "most": most, "points": placed}

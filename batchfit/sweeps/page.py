"""A pre-flight report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from batchfit.sweeps.report import Checked, Preflight, Verdict, config_key, value_of
from batchfit.sweeps.space import is_number
from batchfit.sweeps.table import config_rows, headline, moving_effects, show, summary_rows
from batchfit.units import GIB, format_bytes

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 96em; padding: 0 1em; }
body { color: #1c1c1c; background: #fff }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .wide { overflow-x: auto }
th, td { padding: .2em .8em .2em 0; text-align: left; vertical-align: top } .wide tr { border-top: 1px solid #e2e2e2 }
.wide { font-size: 13px; white-space: nowrap } .wide td:last-child { white-space: normal; min-width: 20em }
svg { width: 290px; font-size: 11px } line { stroke: #d8d8d8 } line.budget { stroke: #b3261e; stroke-dasharray: 5 3 }
.fits { fill: #1b6ca8; color: #1b6ca8 } .needs_plan { fill: #b86200; color: #b86200 }
.does_not_fit { fill: #b3261e; color: #b3261e } .invalid { color: #767676 } circle { fill-opacity: .75 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 45, 275, 15, 165


def render_page(report: Preflight) -> str:
    header, *rows = config_rows(report)
    summary = "".join(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in summary_rows(report))
    warnings = "".join(f"<li>{escape(warning)}</li>" for warning in report.warnings)
    names = [effect.parameter for effect in moving_effects(report)]
    body = "".join(
        f'<tr class="{checked.verdict}" title="{escape(config_key(checked.config))}">'
        f"{_cells('td', [*row, checked.message])}</tr>"
        for checked, row in zip(report.configs, rows, strict=True)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>batchfit pre-flight</title><style>{_STYLE}</style></head><body>
<h1>{escape(headline(report))}</h1><table>{summary}</table><ul>{warnings}</ul>
<h2>Memory as written</h2>
<p>The estimated peak of each configuration at its own batch size, in GiB: <span class="fits">fits</span>,
<span class="needs_plan">needs a plan</span>, <span class="does_not_fit">fits at no size</span> (drawn at the top).
The dashed line is the budget.</p>
{"".join(_plot(name, report.configs) for name in names or [""])}
<h2>Configurations</h2><div class="wide"><table><tr>{_cells("th", [*header, "note"])}</tr>{body}</table></div>
</body></html>
"""


def _cells(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _plot(name: str, configs: Sequence[Checked]) -> str:
    """With no name, the configurations in their order."""
    points = [
        (value_of(checked.config, name) if name else number, needed, checked)
        for number, checked in enumerate(configs, start=1)
        if checked.verdict is not Verdict.INVALID and (needed := _needed_bytes(checked)) is not None
    ]
    if not points:
        return ""
    budget = max(checked.budget_bytes or 0 for checked in configs)
    top = 1.1 * max(budget, 1, *(needed for _, needed, _ in points if math.isfinite(needed)))
    values = [value for value, _, _ in points]
    if all(map(is_number, values)):
        low, high = min(values), max(values)
        shares = [(value - low) / (high - low) if high > low else 0.5 for value in values]
        ticks = {show(low): min(shares), show(high): max(shares)}
    else:
        labels = list(dict.fromkeys(map(show, values)))
        ticks = {label: (index + 0.5) / len(labels) for index, label in enumerate(labels)}
        shares = [ticks[show(value)] for value in values]

    def x(share: float) -> str:
        return f"{_LEFT + 10 + share * (_RIGHT - _LEFT - 20):.1f}"

    def y(count: float) -> str:
        return f"{_BOTTOM - min(count / top, 1) * (_BOTTOM - _TOP):.1f}"

    marks = []
    for level in (0, top / 2.2, top / 1.1):
        marks.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(level)}" y2="{y(level)}"/>')
        marks.append(f'<text x="{_LEFT - 5}" y="{y(level)}" dy="4" text-anchor="end">{level / GIB:.3g}</text>')
    marks.append(f'<line class="budget" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(budget)}" y2="{y(budget)}"/>')
    marks += [
        f'<text x="{x(at)}" y="180" text-anchor="middle">{escape(label[:14])}</text>' for label, at in ticks.items()
    ]
    for share, (_, needed, checked) in zip(shares, points, strict=True):
        amount = format_bytes(needed) if math.isfinite(needed) else "fits at no size"
        tip = escape(f"{amount}: {config_key(checked.config)}")
        marks.append(
            f'<circle class="{checked.verdict}" cx="{x(share)}" cy="{y(needed)}" r="4"><title>{tip}</title></circle>'
        )
    label = escape(name or "configuration")
    marks.append(f'<text x="{x(0.5)}" y="198" text-anchor="middle" font-weight="bold">{label}</text>')
    return f'<svg viewBox="0 0 290 210" role="img" aria-label="Memory against {label}">{"".join(marks)}</svg>'


def _needed_bytes(checked: Checked) -> float | None:
    return checked.bytes_at((checked.batch_size or 1) / (checked.plan.world_size if checked.plan else 1))

"""A pre-flight report as one HTML page, with no script and nothing to fetch."""

import re

from batchfit.core.answers import PreflightFields
from batchfit.core.schema import config_key
from batchfit.core.sweep_records import Checked, value_of
from batchfit.core.units import format_bytes
from batchfit.report.preflight_plot import plot_of
from batchfit.report.preflight_text import headline, moving_effects, outcome_cells, show, summary_rows
from batchfit.report.templates import template


def render_page(report: PreflightFields) -> str:
    plotted = [effect.parameter for effect in moving_effects(report)] or [""]
    # All that vary, since one that moves no memory may be why a configuration is invalid.
    ordered = sorted(report.effects, key=lambda effect: effect.direction == "none")
    names = [effect.parameter for effect in ordered if effect.parameter != report.batch_key]
    budget = max((checked.budget_bytes or 0 for checked in report.configs), default=0)

    def cells(checked: Checked) -> list[str]:
        batch, verdict, plan, peak = outcome_cells(checked)
        return [verdict, batch, plan, peak, checked.role, *(show(value_of(checked.config, name)) for name in names)]

    return template("preflight.html").render(
        headline=headline(report),
        summary=summary_rows(report),
        warnings=report.warnings,
        is_estimate=bool(report.estimated_for),
        plots=[plot for name in plotted if (plot := plot_of(name, report.configs))],
        budget=budget and format_bytes(budget),
        header=["verdict", "batch", "plan", "peak", "chosen as", *names],
        rows=[(checked, cells(checked)) for checked in report.configs],
        config_key=config_key,
        name_parts=re.compile(r"[^._/]+[._/]*|[._/]+").findall,  # where a long heading may break
    )

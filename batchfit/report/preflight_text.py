"""A pre-flight report in words and rows, for the terminal and the page."""

import re
from collections import Counter
from collections.abc import Sequence

from batchfit.core.answers import PreflightFields, ResultFields
from batchfit.core.records import Protection
from batchfit.core.sweep_records import Checked, Effect, SafeSizeCoverage, Verdict, value_of
from batchfit.core.units import format_bytes
from batchfit.report.text import framed, not_validated, printable, protection_rows, table

_HEADLINES = {
    Verdict.FITS: "Every valid configuration checked fits as written.",
    Verdict.NEEDS_PLAN: "Some configurations do not fit as written, and need accumulation.",
    Verdict.DOES_NOT_FIT: "Some configurations fit at no batch size.",
    Verdict.INVALID: "No configuration is valid.",
    Verdict.FAILED: "Some configurations crashed or ended in an error, so their memory is not known.",
    None: "This check was interrupted.",
}


def describe_preflight(report: PreflightFields) -> str:
    # A crash matters more than a refusal, and only the first few reasons are shown.
    configs = sorted(report.configs, key=lambda checked: checked.verdict is not Verdict.FAILED)
    reasons = dict.fromkeys(
        c.message for c in configs if c.message and not any(c.message in warning for warning in report.warnings)
    )
    lines = [*table(config_rows(report)), "", headline(report), *table(summary_rows(report))]
    lines += [f"Reason: {printable(reason)}" for reason in list(reasons)[:5]]
    gaps = _gaps(report.warnings)
    return framed(lines, gaps, [warning for warning in report.warnings if not is_gap(warning)])


def marked_warnings(result: ResultFields) -> list[str]:
    """A pre-flight stores only warnings, so those that say what was not seen carry that in their text."""
    return [not_validated([warning]) if warning in result.unseen else warning for warning in result.warnings]


def is_gap(warning: str) -> bool:
    return warning.startswith(not_validated([]))


def kind_of_warning(warning: str) -> str:
    """Warnings of one kind differ only in their figures."""
    return re.sub(r"[\d.,]+( [KMG]iB)?", "", warning)[:60]


def _gaps(warnings: Sequence[str]) -> list[str]:
    return [warning.removeprefix(not_validated([])) for warning in warnings if is_gap(warning)]


def describe_check(checked: Checked) -> str:
    detail = _plan(checked) if checked.plan else printable(checked.message)
    doubt = ", NOT validated" if _gaps(checked.warnings) else ""
    return f"{checked.role}: {checked.verdict} ({detail}){doubt}"


def headline(report: PreflightFields) -> str:
    doubt = " That is NOT validated: a part of the run was not seen, and the sizes leave more room."
    return _HEADLINES[report.verdict] + (doubt if _gaps(report.warnings) else "")


def not_covered(checked: Checked, names: Sequence[str]) -> str:
    return f"The safe size does not cover {_values(checked, names)}, which failed: {printable(checked.message)}"


def memory_step(step: Checked, corner: Checked, names: Sequence[str], rise: float) -> str:
    return (
        f"Memory steps up: {_values(step, names)} takes {rise:.0%} more than {_values(corner, names)}, probably "
        "because another kernel runs for that shape. Configurations that were not checked may hide other steps."
    )


def unresolved_value(name: str, reason: str) -> str:
    return printable(f"{name} could not be resolved, so the factory got it as written ({reason}).")


def _values(checked: Checked, names: Sequence[str]) -> str:
    """In full, since two configurations may differ only in a late digit."""
    return printable(", ".join(f"{name}={value_of(checked.config, name)}" for name in names))


def moving_effects(report: PreflightFields) -> list[Effect]:
    return [effect for effect in report.effects if effect.direction in ("up", "down", "varies")]


def config_rows(report: PreflightFields) -> list[list[str]]:
    """A header, then each configuration by the parameters that matter, or by all that vary if none does."""
    shown = [effect.parameter for effect in report.effects if effect.direction != "none"]
    names = [name for name in shown or [effect.parameter for effect in report.effects] if name != report.batch_key]
    rows = [[*map(printable, names), "batch", "verdict", "plan", "peak", "chosen as"]]
    for checked in report.configs:
        values = [show(value_of(checked.config, name)) for name in names]
        rows.append([*values, *outcome_cells(checked), _role(checked, report, names)])
    return rows


def outcome_cells(checked: Checked) -> list[str]:
    peak = format_bytes(checked.peak_bytes) if checked.peak_bytes else ""
    return [str(checked.batch_size or ""), str(checked.verdict), _plan(checked), peak]


def _role(checked: Checked, report: PreflightFields, columns: list[str]) -> str:
    """With what it changed, where no column shows that."""
    corner = next((entry for entry in report.configs if entry.plan), checked)
    hidden = [effect.parameter for effect in report.effects if effect.parameter not in columns]
    changed = [name for name in hidden if value_of(checked.config, name) != value_of(corner.config, name)]
    if checked.role not in ("screen", "neighbour", "step") or not changed:
        return checked.role
    return f"{checked.role}: {printable(changed[0])}={show(value_of(checked.config, changed[0]))}"


def summary_rows(report: PreflightFields) -> list[tuple[str, str]]:
    safe = report.safe_micro_batch_size
    rows = [
        ("Safe micro-batch", f"{safe} per device; plan each run with plan_batches(batch, {safe})" if safe else "none")
    ]
    if safe and (failed := sum(checked.verdict is Verdict.FAILED for checked in report.configs)):
        rows.append(("Not for", f"the {failed} configuration(s) that failed, named below, or others like them"))
    if report.safe_size_coverage:
        lines = _coverage_lines(report.safe_size_coverage, "was traced" if report.estimated_for else "ran")
        rows += [("" if index else "Checked against", line) for index, line in enumerate(lines)]
    if report.failing_share is not None and report.failing_share_range:
        low, high = report.failing_share_range
        certainty = "exact" if low == high else f"estimated; 90% range {low:.0%} to {high:.0%}"
        rows.append(("Fails as written", f"{report.failing_share:.0%} of valid configurations ({certainty})"))
    roles = Counter(checked.role for checked in report.configs)
    whole = f"{report.space_size:,}" if report.space_size else "a continuous space"
    rows.append(
        ("Covered", f"{len(report.configs)} of {whole}: {', '.join(f'{n} {role}' for role, n in roles.items())}")
    )
    moving = [
        f"{printable(e.parameter)} ({e.direction}; heaviest {show(e.heaviest_value)})" for e in moving_effects(report)
    ]
    rows += [("" if index else "Moves memory", text) for index, text in enumerate(moving)]
    if still := [printable(effect.parameter) for effect in report.effects if effect.direction == "none"]:
        rows.append(("No effect seen", ", ".join(still)))
    held_back = sorted({one for checked in report.configs for one in checked.held_back_writes})
    return rows + protection_rows(Protection.weakest(checked.protection for checked in report.configs), held_back)


def _coverage_lines(coverage: SafeSizeCoverage, tried: str) -> list[str]:
    lines = []
    if coverage.parameters:
        possible = coverage.combinations - coverage.refused
        share = 100 * coverage.measured / possible
        percent = f"{share:.2g}%" if 0.001 <= share < 99 else f"{int(share)}%" if share > 1 else "under 0.001%"
        refused = f", without {coverage.refused:,} found invalid" if coverage.refused else ""
        names = printable(", ".join(coverage.parameters))
        lines.append(f"{coverage.measured:,} of {possible:,} combinations ({percent}{refused}) of {names}")
    if coverage.continuous:
        lines.append(f"only some values of {printable(', '.join(coverage.continuous))}")
    lines = lines or ["all that may move memory, which is only the batch size"]
    count = f"{coverage.validated} " if coverage.validated > 1 else ""
    return [*lines, f"the size itself {tried} on the {count}heaviest of those checked"]


def show(value: object) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else printable(str(value))
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"


def _plan(checked: Checked) -> str:
    plan = checked.plan
    if plan is None:
        return ""
    ranks = f" x {plan.world_size} ranks" if plan.world_size > 1 else ""
    return f"{plan.micro_batch_size} x {plan.accumulation_steps}{ranks}"

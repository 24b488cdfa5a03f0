"""One record from the reports of several ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from batchfit.failures import Failure
from batchfit.job import DataFacts, Report


def root_cause(failures: Sequence[Failure | None]) -> Failure | None:
    """A bug outranks lack of memory, a certain cause an ambiguous one, and anything a lost connection."""
    ranked = [(rank, failure) for rank, failure in enumerate(failures) if failure]
    if not ranked:
        return None
    rank, cause = min(ranked, key=lambda entry: (entry[1].symptom, not entry[1].is_fatal, entry[1].ambiguous))
    return replace(cause, message=f"Rank {rank}: {cause.message}") if len(failures) > 1 else cause


def merge_reports(reports: Sequence[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    trials = [report.trial for report in reports]
    failure = root_cause([report.failure for report in reports])
    short = [report for report in reports if report.trial.available_size is not None]
    if short and (failure is None or failure.symptom):
        decider, failure = min(short, key=lambda report: report.trial.available_size or 0), None
    elif failure:
        decider = next(r for r in reports if r.failure and failure.message.endswith(r.failure.message))
    else:
        decider = min(reports, key=_room_bytes)
    trial = replace(
        decider.trial,
        steps=min(trial.steps for trial in trials),
        baseline_restored=all(trial.baseline_restored for trial in trials),
        leaked_bytes=max(trial.leaked_bytes for trial in trials),
        forecast_size=min((trial.forecast_size for trial in trials if trial.forecast_size), default=None),
        rank_peak_bytes=tuple(trial.peak_bytes for trial in trials),
        message=failure.message if failure else decider.trial.message,
    )
    return replace(
        decider,
        trial=trial,
        failure=failure,
        warnings=tuple(dict.fromkeys(warning for report in reports for warning in report.warnings)),
        memory_taken=" ".join(report.memory_taken for report in reports if report.memory_taken) or None,
        # After a failure the ranks are out of step, and their group is of no further use.
        reusable=all(report.reusable and report.trial.fits for report in reports),
    )


def merge_facts(facts: Sequence[DataFacts]) -> DataFacts:
    shortest = min(facts, key=lambda entry: entry.length or math.inf)
    warnings = tuple(dict.fromkeys(warning for entry in facts for warning in entry.warnings))
    return replace(shortest, warnings=warnings)


def _room_bytes(report: Report) -> float:
    trial = report.trial
    return (trial.cap_bytes or math.inf) - (trial.tensor_peak_bytes or 0)

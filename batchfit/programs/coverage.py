"""How much of a program a trial went through, from the reports of all its processes."""

import linecache

from batchfit.core.records import Coverage
from batchfit.programs.reach import Reach
from batchfit.programs.records import Line, Report
from batchfit.programs.source_lines import Source
from batchfit.report.text import place


def coverage_of(reports: list[Report], working: list[Report], own_lines: set[Line] | None) -> Coverage:
    lines = {line for report in reports for line in report.lines}
    linecache.checkcache()
    sources = map(Source, sorted({file for file, _ in lines}))
    model_lines = {line for report in reports for line in report.model_lines}
    settled = frozenset.intersection(*(report.settled_lines for report in working))
    model_names = {name for report in reports for name in report.model_names}
    unreached = Reach(sources, lines, model_lines, settled, model_names).unreached()
    main = max(working, key=lambda report: report.reply.trial.steps)
    reached_end = not any(report.was_stopped for report in reports)
    places = tuple(place(*line) for line in sorted(set(unreached)) if own_lines is None or line in own_lines)
    return Coverage(main.epochs, main.reply.trial.steps, main.full_size_steps, reached_end, places)

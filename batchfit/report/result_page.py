"""A result as HTML, with no script and nothing to fetch: a whole page, or a part of a notebook's."""

from collections.abc import Iterator

from batchfit.core.answers import ResultFields
from batchfit.core.records import Phase, StepMemory
from batchfit.core.units import MIB, format_bytes
from batchfit.report import throughput
from batchfit.report.module_rows import module_rows
from batchfit.report.result_plots import LAYERS, describe_place, size_plot, step_plot
from batchfit.report.templates import template
from batchfit.report.text import final_trial, first_line, headline, printable, summary_rows

_NO_STEP = (
    "This result has no record of a step, so memory through it and by module cannot be shown. It was stored by an "
    "earlier batchfit, or its device gives no figures, or the run called no module after its first step."
)
_NO_PEAKS = "No trial has a figure for its peak, since the device reports none."
_NO_CALLS = "No call of a module was seen inside the model, as under torch.compile, so activations are not split."
_NO_FORWARD = "The forward pass is not drawn: no call of a module was seen in it, as under torch.compile."
_LEFT_OUT = "The step has {count:,} more forward and backward passes, none of them fuller."
_PEAK_ELSEWHERE = "The run's highest use, {used}, came outside this step ({phase})."
_CACHE = "The peak of {peak} in the other plot is what the allocator reserved, which includes its cache."
_RUNTIME = "Libraries and data take {runtime} besides."
_NOTABLY = 1.05  # less is within what the two readings differ by anyway


def render_page(result: ResultFields, is_whole: bool = True) -> str:
    step = result.memory.step
    runtime = result.memory.runtime_bytes or 0
    runtime *= runtime >= MIB
    plot = step and step_plot(step, runtime)
    page = template("result.html", bytes=format_bytes, first_line=first_line, place=describe_place).render(
        is_whole=is_whole,
        result=result,
        headline=headline(result),
        summary=summary_rows(result),
        sizes=size_plot(result),
        no_peaks=_NO_PEAKS,
        step=plot,
        step_notes=list(_step_notes(result, step, runtime)) if step and plot else [_NO_STEP],
        modules=module_rows(step, runtime) if step else [],
        module_note=_NO_CALLS if step and not _shows_calls(step) else "",
        layers=LAYERS,
        speeds=result.throughput and throughput.rows(result.throughput, result.batch_size),
    )
    # A file's name may hold bytes that are no text, and UTF-8 could not store them.
    return "\n".join(map(printable, page.split("\n")))


def _step_notes(result: ResultFields, step: StepMemory, runtime_bytes: int) -> Iterator[str]:
    if all(moment.phase != Phase.FORWARD for moment in step.moments):
        yield _NO_FORWARD
    if runtime_bytes:
        yield _RUNTIME.format(runtime=format_bytes(runtime_bytes))
    if step.passes_left_out:
        yield _LEFT_OUT.format(count=step.passes_left_out)
    final = final_trial(result)
    most = max(step.peak_bytes, (final and final.tensor_peak_bytes) or 0)
    if final and most > _NOTABLY * step.peak_bytes:
        phase = max(final.phase_bytes, key=final.phase_bytes.__getitem__)
        yield _PEAK_ELSEWHERE.format(
            used=format_bytes(most), phase="evaluation" if phase == Phase.EVALUATION else phase
        )
    if result.peak_bytes and result.peak_bytes > _NOTABLY * most:
        yield _CACHE.format(peak=format_bytes(result.peak_bytes))


def _shows_calls(step: StepMemory) -> bool:
    return any(module.activations_bytes is not None for module in step.modules)

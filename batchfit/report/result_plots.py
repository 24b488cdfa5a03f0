"""Lay out a result's two plots. Positions are percentages of the plot: from its left, and from its top."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchfit.core.answers import ResultFields
from batchfit.core.records import Moment, Phase, StepMemory, Trial
from batchfit.core.units import GIB, KIB, MIB, format_bytes
from batchfit.report.text import final_trial, first_line
from batchfit.search.estimate import Estimate

Point = tuple[float, float]
Ticks = list[tuple[str, float]]
LAYERS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients",
    "activations": "activations and temporaries",
}
_FURTHEST_FAILURE = 2.5  # times the largest fit; one beyond it would crowd the others into a corner
_LINE_POINTS = 24
_NARROWEST_PHASE = 0.22  # of the step's readings: the optimizer has only two or three
_NARROWEST_LABEL = 12


@dataclass(frozen=True)
class MemoryAxis:
    unit: str
    top_bytes: float
    ticks: Ticks

    @classmethod
    def up_to(cls, most_bytes: float) -> "MemoryAxis":
        unit, unit_bytes = ("GiB", GIB) if most_bytes >= GIB else ("MiB", MIB) if most_bytes >= MIB else ("KiB", KIB)
        most = 1.04 * max(most_bytes, 1) / unit_bytes
        return cls(unit, most * unit_bytes, [(f"{tick:g}", _percent(1 - tick / most)) for tick in _round_values(most)])

    def at(self, count: float) -> float:
        return _percent(1 - count / self.top_bytes)


@dataclass(frozen=True)
class SizePlot:
    axis: MemoryAxis
    ticks: Ticks
    marks: list[tuple[Point, str, str]]  # where, the kind, and its description
    tensors: list[Point]
    budget: float | None
    cap: float | None
    answer: float
    off_scale: list[int]  # sizes


@dataclass(frozen=True)
class StepPlot:
    axis: MemoryAxis
    layers: dict[str, list[Point]]  # outlines, by the keys of LAYERS
    phases: list[tuple[str, float, float]]  # a label, if there is room for one, and both edges
    readings: list[tuple[float, float, str]]  # both edges, and a description
    peak: Point
    fullest: Moment
    at_peak: dict[str, int]  # by the keys of LAYERS


def size_plot(result: ResultFields) -> SizePlot | None:
    """None where no trial measured its memory."""
    peaks = [trial.peak_bytes for trial in result.trials if trial.fits and trial.peak_bytes]
    if not peaks:
        return None
    largest = max(result.batch_size, *(trial.batch_size for trial in result.trials if trial.fits))
    shown = [trial for trial in result.trials if trial.batch_size <= _FURTHEST_FAILURE * largest]
    right = 1.06 * max(largest, *(trial.batch_size for trial in shown))
    axis = MemoryAxis.up_to(max(result.budget_bytes or 0, *peaks))
    marks = []
    for trial in shown:
        # A failed trial's peak is only where it stopped, so it goes above the scale.
        height = axis.at(trial.peak_bytes) if trial.fits and trial.peak_bytes else -5.0
        kind = "failed" if not trial.fits else "validation" if trial.validation else "probe"
        if trial.peak_bytes or not trial.fits:
            marks.append(((_percent(trial.batch_size / right), height), kind, _describe_trial(trial)))
    tensors = []
    if estimate := Estimate.of(result.trials):
        sizes = (largest * n / _LINE_POINTS for n in range(_LINE_POINTS + 1))
        tensors = [(_percent(size / right), axis.at(max(0, estimate.bytes_at(size)))) for size in sizes]
    final = final_trial(result)
    cap = final.cap_bytes if final and final.cap_bytes != result.budget_bytes else None
    return SizePlot(
        axis=axis,
        ticks=[(f"{tick:,.0f}", _percent(tick / right)) for tick in _round_values(right, least_step=1, most_steps=4)],
        marks=marks,
        tensors=tensors,
        budget=axis.at(result.budget_bytes) if result.budget_bytes else None,
        cap=axis.at(cap) if cap else None,
        answer=_percent(result.batch_size / right),
        off_scale=sorted({trial.batch_size for trial in result.trials} - {trial.batch_size for trial in shown}),
    )


def step_plot(step: StepMemory, runtime_bytes: int) -> StepPlot | None:
    """Without what the process held before the model, which on the CPU would dwarf the step."""
    moments = [replace(moment, used_bytes=max(0, moment.used_bytes - runtime_bytes)) for moment in step.moments]
    if len(moments) < 2:
        return None
    axis = MemoryAxis.up_to(step.peak_bytes - runtime_bytes)
    edges = _positions(moments)
    splits = [_split(moment, step) for moment in moments]
    layers = {}
    below = [0] * len(moments)
    for layer in LAYERS:
        above = [level + split[layer] for level, split in zip(below, splits, strict=True)]
        if above != below:
            floor, roof = ([*zip(edges, map(axis.at, levels), strict=True)] for levels in (below, above))
            layers[layer] = roof + floor[::-1]
        below = above
    phases = []
    for phase, start, end in _stretches(moments):
        has_label = phase != Phase.LOADING and edges[end] - edges[start] >= _NARROWEST_LABEL
        phases.append((phase if has_label else "", edges[start], edges[end]))
    middles = [0.0, *(round((left + right) / 2, 2) for left, right in itertools.pairwise(edges)), 100.0]
    readings = [
        (left, right, _describe_moment(moment, split))
        for (left, right), moment, split in zip(itertools.pairwise(middles), moments, splits, strict=True)
    ]
    top = max(range(len(moments)), key=lambda n: moments[n].used_bytes)
    peak = edges[top], axis.at(moments[top].used_bytes)
    return StepPlot(axis, layers, phases, readings, peak, moments[top], splits[top])


def describe_place(moment: Moment) -> str:
    places = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's step"}
    where = f"in {places[moment.phase]}" if moment.phase in places else "between passes"
    return f"{where}, at {moment.module}" if moment.module else where


def _split(moment: Moment, step: StepMemory) -> dict[str, int]:
    """What is left of the reading is activations. Weights that wait on the host are in no reading."""
    known = (step.weights_bytes, step.optimizer_bytes, moment.gradients_bytes, moment.used_bytes)
    levels = [min(level, moment.used_bytes) for level in itertools.accumulate(known, initial=0)]
    return dict(zip(LAYERS, (high - low for low, high in itertools.pairwise(levels)), strict=True))


def _stretches(moments: Sequence[Moment]) -> list[tuple[str, int, int]]:
    """Each run of one phase, from its first moment to the next run's first."""
    runs = [(phase, list(run)) for phase, run in itertools.groupby(range(len(moments) - 1), lambda n: moments[n].phase)]
    return [(phase, run[0], run[-1] + 1) for phase, run in runs]


def _positions(moments: Sequence[Moment]) -> list[float]:
    widths: list[float] = []
    for phase, start, end in _stretches(moments):
        count = end - start
        whole = 0.03 * len(moments) if phase == Phase.LOADING else max(count, _NARROWEST_PHASE * len(moments))
        widths += [whole / count] * count
    return [_percent(passed / sum(widths)) for passed in itertools.accumulate(widths, initial=0.0)]


def _describe_trial(trial: Trial) -> str:
    said = f"peak {format_bytes(trial.peak_bytes)}" if trial.fits else first_line(trial.message) or trial.outcome
    return f"{'Validation' if trial.validation else 'Trial'} at size {trial.batch_size:,}: {said}"


def _describe_moment(moment: Moment, split: dict[str, int]) -> str:
    parts = (f"{LAYERS[layer]} {format_bytes(count)}" for layer, count in reversed(split.items()) if count)
    return "\n".join([f"{format_bytes(moment.used_bytes)} {describe_place(moment)}", *parts])


def _round_values(most: float, least_step: float = 0, most_steps: int = 5) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / (most_steps + 1)))
    step = max(least_step, next(f * power for f in (1, 2, 5, 10, 20) if most / (f * power) < most_steps + 1))
    return [n * step for n in range(int(most / step) + 1)]


def _percent(share: float) -> float:
    return round(100 * share, 2)

"""Take out of timings what the machine's own changing speed put there."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from batchfit.core.requests import Stretch, Timed

Runs = Mapping[int, Sequence[Timed]]  # by size; empty for one that could not be timed


def steadied(runs: Runs) -> Runs:
    """As if the machine had always had its mean speed."""
    by_size = [[one for run in own for one in run.stretches if one.machine_speed] for own in runs.values()]
    if not (power := _dependence([stretches for stretches in by_size if stretches])):
        return runs
    usual = statistics.geometric_mean(one.machine_speed or 1 for stretches in by_size for one in stretches)

    def steady(stretch: Stretch) -> Stretch:
        factor = ((stretch.machine_speed or usual) / usual) ** power
        return replace(stretch, seconds=stretch.seconds * factor, loader_seconds=stretch.loader_seconds * factor)

    return {size: [replace(run, stretches=tuple(map(steady, run.stretches))) for run in runs[size]] for size in runs}


def _dependence(by_size: Sequence[Sequence[Stretch]]) -> float:
    """How far a size's speed follows the machine's, from 0 to 1. Work that waits for a disk does not follow at all."""
    machine = [one for own in by_size for one in _centred([stretch.machine_speed or 1 for stretch in own])]
    speeds = [one for own in by_size for one in _centred([stretch.speed for stretch in own])]
    spread = sum(one * one for one in machine)
    return min(1.0, max(0.0, sum(a * b for a, b in zip(machine, speeds, strict=True)) / spread)) if spread else 0.0


def _centred(speeds: Sequence[float]) -> list[float]:
    mean = statistics.geometric_mean(speeds)
    return [math.log(speed / mean) for speed in speeds]

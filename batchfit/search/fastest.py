"""Which size to time next, and which is the fastest. Pure functions of the timings."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.records import Timing
from batchfit.core.requests import Timed
from batchfit.search.drift import Runs, steadied
from batchfit.search.space import Space

CLOSE_TO_BEST = 0.97  # as documented; timings seldom tell less apart
_FAR_BELOW_BEST = 0.8  # beyond a timing's noise, so sizes further off need none
_STEEP = 0.9  # between neighbouring sizes
_NARROW = 1.15  # a ratio of sizes
_MOST_RUNS, _MOST_REPEATS = 4, 12  # at one size, and at all together; twice that while the best is very uncertain
_NOISE_BETWEEN_RUNS = 0.02  # at the least
# Workers should hide all loading. Without them, the loader and the device take turns.
_LOADER_BOUND_SHARE = {True: 0.15, False: 0.5}


def timing_of(size: int, runs: Sequence[Timed]) -> Timing:
    """The slowest and the fastest fifth of the stretches are left out, as the machine's other work disturbs some."""
    stretches = sorted((stretch for run in runs for stretch in run.stretches), key=lambda stretch: stretch.speed)
    count = len(stretches)
    kept = stretches[count // 5 : count - count // 5]
    seconds = sum(stretch.seconds for stretch in kept)
    speed = sum(one.samples for one in kept) / seconds
    share = sum(one.loader_seconds for one in kept) / seconds
    noise = statistics.stdev(one.speed for one in stretches) / math.sqrt(count) / speed if count > 1 else None
    return Timing(size, speed, noise, share, share >= _LOADER_BOUND_SHARE[runs[0].has_loader_workers])


def curve_of(runs: Runs) -> list[Timing]:
    """A machine's speed drifts, which no single run shows. Sizes that were timed again show it for all."""
    runs = steadied(runs)
    speeds = [[math.log(timing_of(size, [run]).samples_per_second) for run in runs[size]] for size in runs]
    variances = [statistics.variance(repeated) for repeated in speeds if len(repeated) > 1]
    drift = math.sqrt(statistics.fmean(variances)) if variances else 0.0
    curve = [timing_of(size, runs[size]) for size in sorted(runs) if runs[size]]
    return [
        replace(one, noise=max(one.noise or 0, drift / math.sqrt(len(runs[one.batch_size])))) if drift else one
        for one in curve
    ]


def best_of(curve: Sequence[Timing]) -> Timing:
    return max(curve, key=lambda timing: timing.samples_per_second)


def chosen_from(curve: Sequence[Timing]) -> Timing:
    enough = CLOSE_TO_BEST * best_of(curve).samples_per_second
    return next(timing for timing in curve if timing.samples_per_second >= enough)


def next_to_time(runs: Runs, largest: int, space: Space) -> int | None:
    """Down from the largest in long strides, then around the best, and then again wherever noise could decide."""
    sizes = _ladder(largest, space)
    curve = curve_of(runs)

    def untimed(*wanted: int) -> int | None:
        return next((size for size in wanted if size not in runs), None)

    if (size := untimed(*_strides(sizes, curve))) or not curve:
        return size
    best = best_of(curve).batch_size
    chosen = chosen_from(curve).batch_size
    return (
        untimed(*_below(best, sizes), *_above(best, sizes))
        or (best if len(curve) > 1 and len(runs[best]) == 1 else None)  # the best of several is often a lucky one
        or untimed(*_below(chosen, sizes), *_halfway(curve, sizes, space), *_towards_drop(curve, space))
        or _in_doubt(runs, curve)
    )


def _ladder(largest: int, space: Space) -> list[int]:
    """Powers of two and the largest size, as far as the space allows them. In rising order."""
    top = min(largest, space.ceiling)
    powers = (1 << power for power in range(1, top.bit_length()))
    usable = filter(None, (space.usable(max(power, space.floor)) for power in powers))
    return sorted({size for size in usable if size < 0.75 * top} | {largest})


def _strides(sizes: Sequence[int], curve: Sequence[Timing]) -> list[int]:
    """Every other size, until the speed is far below the best and still falling."""
    speeds = {timing.batch_size: timing.samples_per_second for timing in curve}
    found = []
    best = previous = 0.0
    for size in sizes[::-2]:
        found.append(size)
        if size in speeds:
            if speeds[size] < min(previous, _FAR_BELOW_BEST * best):
                break
            best = max(best, speeds[size])
            previous = speeds[size]
    return found


def _below(size: int, sizes: Sequence[int]) -> list[int]:
    return [other for other in sizes if other < size][-1:]


def _above(size: int, sizes: Sequence[int]) -> list[int]:
    return [other for other in sizes if other > size][:1]


def _halfway(curve: Sequence[Timing], sizes: Sequence[int], space: Space) -> list[int]:
    """Where the speed rises to the best size and falls steeply after it, its peak may lie on either side."""
    best = best_of(curve)
    speeds = {timing.batch_size: timing.samples_per_second for timing in curve}
    above = _above(best.batch_size, sizes)
    if best.batch_size not in sizes or not above or speeds.get(above[0], 0) >= _STEEP * best.samples_per_second:
        return []
    middles = (space.usable((best.batch_size + other) / 2) for other in [*above, *_below(best.batch_size, sizes)])
    return [size for size in middles if size and sizes[0] < size]


def _towards_drop(curve: Sequence[Timing], space: Space) -> list[int]:
    """Bisects up to a sudden drop, as where a cache overflows, while the rise so far promises a gain."""
    position = curve.index(best := best_of(curve))
    if not 0 < position < len(curve) - 1:
        return []
    below = curve[position - 1]
    above = curve[position + 1]
    gap = above.batch_size / best.batch_size
    gain = (best.samples_per_second / below.samples_per_second) ** math.log(gap, best.batch_size / below.batch_size)
    if above.samples_per_second >= _STEEP * best.samples_per_second or gap < _NARROW or gain * CLOSE_TO_BEST <= 1:
        return []
    return [size] if (size := space.usable((best.batch_size + above.batch_size) / 2)) else []


def _in_doubt(runs: Runs, curve: Sequence[Timing]) -> int | None:
    def noise(timing: Timing) -> float:
        return max(timing.noise or 0, _NOISE_BETWEEN_RUNS / math.sqrt(len(runs[timing.batch_size])))

    doubted = []
    chosen = chosen_from(curve).batch_size
    for timing in curve if len(curve) > 1 else ():
        rival = best_of([other for other in curve if other is not timing])
        distance = abs(timing.samples_per_second / rival.samples_per_second - CLOSE_TO_BEST)
        if timing.batch_size <= chosen and distance < 2 * math.hypot(noise(timing), noise(rival)):
            doubted += [timing.batch_size, rival.batch_size]
    size = min(reversed(doubted), key=lambda size: len(runs[size]), default=None)
    repeats = sum(len(runs[timing.batch_size]) - 1 for timing in curve)
    patience = 2 if noise(best_of(curve)) > 1 - CLOSE_TO_BEST else 1
    return size if size and len(runs[size]) < patience * _MOST_RUNS and repeats < patience * _MOST_REPEATS else None

"""What the checked configurations say about the whole space."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from batchfit.core.sweep_records import Checked, Effect, SafeSizeCoverage, Verdict, is_number
from batchfit.report import messages, preflight_text
from batchfit.sweeps.space import Parameter, Point, SweepSpace

Entry = tuple[Point, Checked]

# A smaller difference in memory is noise.
_NOTICEABLE = 0.01
_BATCH_DRAWS = 64  # quantiles that stand for the batch size's distribution
_Z_90 = 1.645


def differences(one: Point, other: Point) -> list[int]:
    return [index for index, (a, b) in enumerate(zip(one, other, strict=True)) if a != b]


def reference_size(valid: Sequence[Entry]) -> int:
    """The size at which to compare configurations: about where the heaviest of them fills the device."""
    planned = [checked for _, checked in valid if checked.plan]
    limited = [c.plan.micro_batch_size for c in planned if c.plan and c.verdict is Verdict.NEEDS_PLAN]
    return min(limited) if limited else max((c.plan.micro_batch_size for c in planned if c.plan), default=1)


def weight(checked: Checked, size: int) -> float:
    """Without memory figures, a smaller micro-batch is the only sign of a heavier configuration."""
    estimate = checked.bytes_at(size)
    return estimate if estimate is not None else 1 / checked.plan.micro_batch_size if checked.plan else 0.0


def is_heavier(one: Checked, other: Checked, size: int) -> bool:
    return weight(one, size) > weight(other, size) * (1 + _NOTICEABLE)


def differs(one: Checked, other: Checked, size: int) -> bool:
    return is_heavier(one, other, size) or is_heavier(other, one, size)


def effects(space: SweepSpace, valid: Sequence[Entry], batch_index: int | None) -> list[Effect]:
    """From the pairs of configurations that differ in one parameter alone."""
    size = reference_size(valid)
    pairs: dict[int, list[tuple[Entry, Entry]]] = {}
    for one, other in itertools.permutations(valid, 2):
        changed = [index for index in differences(one[0], other[0]) if index != batch_index]
        if len(changed) == 1 and not all(checked.verdict is Verdict.DOES_NOT_FIT for _, checked in (one, other)):
            pairs.setdefault(changed[0], []).append((one, other))
    found = []
    for index, parameter in enumerate(space.parameters):
        if parameter.count == 1:
            continue
        heavier = [(one, other) for one, other in pairs.get(index, []) if is_heavier(one[1], other[1], size)]
        if index == batch_index:
            found.append(Effect(parameter.name, "up", parameter.ends[1]))
        elif not heavier:
            found.append(Effect(parameter.name, "none" if index in pairs else "unknown"))
        else:
            rises = {one[0][index] > other[0][index] for one, other in heavier} if parameter.is_numeric else set()
            direction = "varies" if len(rises) != 1 else "up" if rises == {True} else "down"
            heaviest = max((one for one, _ in heavier), key=lambda entry: weight(entry[1], size))
            found.append(Effect(parameter.name, direction, heaviest[0][index]))
    return found


def failing_share(
    valid: Sequence[Entry], batch: Parameter | None, margin: float
) -> tuple[float | None, list[float] | None]:
    """Among valid configurations, with a 90% range. Exact for a grid that was checked whole."""
    if grid := [checked for _, checked in valid if checked.role == "grid"]:
        share = sum(checked.verdict is not Verdict.FITS for checked in grid) / len(grid)
        return share, [share, share]
    # Corners and screening were chosen for being heavy, so only the sample speaks for the space.
    sample = [checked for _, checked in valid if checked.role == "sample"]
    if not sample:
        return None, None
    count = len(sample)
    share = sum(_chance_of_failing(checked, batch, margin) for checked in sample) / count
    centre = share + _Z_90**2 / (2 * count)
    spread = _Z_90 * math.sqrt(share * (1 - share) / count + _Z_90**2 / (4 * count**2))
    return share, [min(1.0, max(0.0, (centre + sign * spread) / (1 + _Z_90**2 / count))) for sign in (-1, 1)]


def _chance_of_failing(checked: Checked, batch: Parameter | None, margin: float) -> float:
    """Over all the batch sizes that it could have drawn, which says more than the one that it did."""
    if checked.verdict is Verdict.FAILED:
        return 1.0
    if batch is None or not (checked.memory_lines and checked.budget_bytes and checked.batch_size and checked.plan):
        return float(checked.verdict is not Verdict.FITS)
    sizes = [
        size for n in range(_BATCH_DRAWS) if is_number(size := batch.quantile((n + 0.5) / _BATCH_DRAWS)) and size > 0
    ]

    def fails(size: int) -> bool:
        assert checked.plan and checked.batch_size and checked.budget_bytes
        if size <= checked.plan.micro_batch_size * checked.plan.world_size:
            return False
        if checked.verdict is Verdict.NEEDS_PLAN and size >= checked.batch_size:
            return True
        return (checked.bytes_at(size / checked.plan.world_size) or 0) > checked.budget_bytes * (1 - margin)

    return sum(map(fails, sizes)) / max(1, len(sizes))


def safe_size_coverage(
    space: SweepSpace, entries: Sequence[Entry], found: Sequence[Effect], batch_index: int | None, validated: int
) -> SafeSizeCoverage:
    """A parameter that moves nothing on its own, as a number of heads, may do so with another, so it counts too."""
    still = {effect.parameter for effect in found if effect.direction == "none"}
    is_whole_grid = len(entries) == space.count
    varied = {i: one for i, one in enumerate(space.parameters) if one.count > 1 and i != batch_index}
    counted = {
        index: one
        for index, one in varied.items()
        if one.levels is not None and (is_whole_grid or not (one.name in still and one.seldom_matters))
    }

    def combinations(wanted: Callable[[Checked], bool]) -> set[str]:
        return {repr([point[index] for index in counted]) for point, checked in entries if wanted(checked)}

    measured = combinations(lambda checked: checked.is_measured)
    return SafeSizeCoverage(
        parameters=[one.name for one in counted.values()],
        combinations=math.prod(int(one.count) for one in counted.values()),
        measured=len(measured),
        refused=len(combinations(lambda checked: checked.verdict is Verdict.INVALID) - measured),
        validated=validated,
        continuous=[one.name for one in varied.values() if one.levels is None and one.name not in still],
    )


def cautions(space: SweepSpace, valid: Sequence[Entry], found: Sequence[Effect], safe: int | None) -> Iterator[str]:
    varied = [parameter.name for parameter in space.parameters if parameter.count > 1]
    if safe:
        yield from (preflight_text.not_covered(c, varied) for _, c in valid if c.verdict is Verdict.FAILED)
    measured = [entry for entry in valid if entry[1].is_measured]
    checks = [checked for _, checked in measured]
    if any(checked.verdict is Verdict.DOES_NOT_FIT for checked in checks):
        yield messages.NO_SAFE_SIZE + (messages.SAFE_FOR_THE_REST.format(size=safe) if safe else "")
    size = reference_size(measured)
    yield from _steps(space, [entry for entry in measured if entry[1].memory_lines], size)
    chosen = [checked for checked in checks if checked.role != "sample"]
    sample = [checked for checked in checks if checked.role == "sample"]
    if chosen and any(all(is_heavier(checked, other, size) for other in chosen) for checked in sample):
        yield messages.HEAVIER_THAN_CORNERS
    if unknown := [effect.parameter for effect in found if effect.direction == "unknown"]:
        yield messages.NOT_ISOLATED.format(names=", ".join(unknown))
    # The heaviest configuration's warning stands for those of its kind.
    by_kind: dict[str, str] = {}
    for checked in sorted(checks, key=lambda checked: -weight(checked, size)):
        for warning in checked.warnings:
            by_kind.setdefault(preflight_text.kind_of_warning(warning), warning)
    yield from by_kind.values()


def _steps(space: SweepSpace, measured: Sequence[Entry], size: int) -> Iterator[str]:
    """If a step gave the heaviest configuration, how it compares with the nearest one whose numbers are larger."""
    chosen = sorted((entry for entry in measured if entry[1].role != "sample"), key=lambda e: -weight(e[1], size))
    others = [entry for entry in chosen if entry[1].role != "step"]
    if not others or not is_heavier(chosen[0][1], others[0][1], size):
        return
    # Of those that weigh the same, the first to be checked has the fewest changes.
    point, step = next(e for e in measured if e[1].role == "step" and not is_heavier(chosen[0][1], e[1], size))
    larger = [
        (other, checked)
        for other, checked in others
        if all(space.parameters[i].is_numeric and other[i] > point[i] for i in differences(point, other))
    ]
    if larger:
        other, corner = min(larger, key=lambda entry: len(differences(point, entry[0])))
        names = [space.parameters[index].name for index in differences(point, other)]
        yield preflight_text.memory_step(step, corner, names, weight(step, size) / weight(corner, size) - 1)

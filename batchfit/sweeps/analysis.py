"""What the checked configurations say about the whole space."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from batchfit.core.sweep_records import Checked, Effect, Verdict, is_number
from batchfit.report import messages
from batchfit.sweeps.space import Parameter, Point, SweepSpace

Entry = tuple[Point, Checked]

# A smaller difference in memory is noise.
_NOTICEABLE = 0.01
_BATCH_DRAWS = 64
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


def cautions(valid: Sequence[Entry], found: Sequence[Effect], safe: int | None) -> Iterator[str]:
    checks = [checked for _, checked in valid]
    if any(checked.verdict is Verdict.DOES_NOT_FIT for checked in checks):
        yield messages.NO_SAFE_SIZE + (messages.SAFE_FOR_THE_REST.format(size=safe) if safe else "")
    size = reference_size(valid)
    chosen = [checked for checked in checks if checked.role != "sample"]
    if any(all(is_heavier(checked, other, size) for other in chosen) for checked in checks if checked.role == "sample"):
        yield messages.HEAVIER_THAN_CORNERS
    if unknown := [effect.parameter for effect in found if effect.direction == "unknown"]:
        yield messages.NOT_ISOLATED.format(names=", ".join(unknown))
    # Warnings of one kind differ only in their figures; the heaviest configuration's stands for them.
    by_kind: dict[str, str] = {}
    for checked in sorted(checks, key=lambda checked: -weight(checked, size)):
        for warning in checked.warnings:
            by_kind.setdefault(re.sub(r"[\d.,]+( [KMG]iB)?", "", warning)[:60], warning)
    yield from by_kind.values()

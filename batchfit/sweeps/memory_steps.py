"""Where memory may step up near a heavy configuration.

Fast kernels need aligned shapes. Attention in float32, for one, keeps its whole matrix of scores unless the width for
each head is a multiple of 4, so a slightly narrower model can take far more memory.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from batchfit.core.sweep_records import is_number
from batchfit.sweeps.space import Parameter, Point, changed

# Up to this, a number counts things, such as layers, and is no dimension that a kernel aligns.
_LARGEST_COUNT = 8
# Kernels ask for multiples of 16 bytes: 8 values in half precision, 4 in float32.
_FULL_ALIGNMENT = 8
_FLOAT32_ALIGNMENT = 4  # elements in the 16 bytes that attention's kernels need
_MOST_NEARBY = 64  # values that stand by, in case the factory refuses one
_DIVIDES = re.compile(r"head|group", re.IGNORECASE)


@dataclass(frozen=True)
class Suspicion:
    """Configurations with one kind of awkward shape, nearest first. Only the factory knows which of them are valid."""

    kind: tuple[object, ...]  # the same near any corner, so that none is looked into twice
    points: list[Point]


def suspicions(parameters: Sequence[Parameter], corner: Point, directions: Mapping[int, str]) -> list[Suspicion]:
    """Likeliest first. ``directions`` has the parameters that may change, each with how it moves memory."""
    moving = [index for index, direction in directions.items() if direction != "none" and parameters[index].is_numeric]
    whole = [index for index in directions if _is_whole(parameters[index])]
    sizes = [index for index in moving if index in whole and parameters[index].ends[1] > _LARGEST_COUNT]
    # A number of heads or groups moves little memory itself, but decides what is left of the size that it divides.
    divisors = [i for i in whole if directions[i] in ("none", "unknown") or _DIVIDES.search(parameters[i].name)]
    sizes = [size for size in sizes if corner[size] > 0]
    alone = [list(_less_aligned(parameters[size], size, corner)) for size in sizes if corner[size] > _LARGEST_COUNT]
    found = [larger for size in sizes for larger in _larger_and_as_awkward(parameters[size], size, corner)]
    found += [first for each in alone for first in each[:1]]
    for size in sizes:
        for divisor in divisors:
            if corner[divisor] > 0 and corner[size] % corner[divisor] == 0 and corner[size] > corner[divisor]:
                found += _with_another_divisor(parameters, size, divisor, corner)
                found += _larger_with_another_divisor(parameters, size, divisor, corner)
    found += [later for each in alone for later in each[1:]]
    # A ratio, such as a width multiplier, hides the size that it gives; one step aside is all there is to try.
    for index in moving:
        if index not in whole and not parameters[index].is_choice and directions[index] != "unknown":
            values = [value for steps in (1, 2, 3) for value in parameters[index].moved(corner[index], steps)]
            found.append(Suspicion((index,), [changed(corner, index, value) for value in values]))
    return found


def _larger_and_as_awkward(parameter: Parameter, index: int, corner: Point) -> Iterator[Suspicion]:
    """A smaller value that is heavier than the largest may lie on a step, whose top is then heavier still."""
    own = corner[index]
    largest = _nearby(parameter, parameter.ends[1])
    for rank, limit in enumerate(sorted({_alignment(own), max(_alignment(own), _alignment(largest[0]) // 2)})):
        if values := [value for value in largest if value > own and _alignment(value) <= limit]:
            yield Suspicion((index, "larger", rank), [changed(corner, index, value) for value in values])


def _less_aligned(parameter: Parameter, index: int, corner: Point) -> Iterator[Suspicion]:
    """This needs no knowledge of what divides the size: of the values that it divides, every other one is awkward."""
    limit = _alignment(corner[index])
    while values := [value for value in _nearby(parameter, corner[index]) if _alignment(value) < limit]:
        yield Suspicion((index, limit), [changed(corner, index, value) for value in values])
        if not parameter.is_choice:
            return
        limit = _alignment(values[0])  # in a list, the nearest need not be the least aligned


def _with_another_divisor(
    parameters: Sequence[Parameter], size: int, divisor: int, corner: Point
) -> Iterator[Suspicion]:
    """With 12 heads every multiple of 16 that is valid gives an aligned head; with 8 heads, 752 does not."""
    values = _nearby(parameters[size], corner[size])

    def least_aligned(count: int) -> tuple[int, list[int]]:
        shares = {value: _grade(value // count) for value in values if value % count == 0}
        least = min(shares.values(), default=_FULL_ALIGNMENT)
        return least, [value for value in shares if shares[value] == least]

    reached = least_aligned(corner[divisor])[0]
    for count in sorted(_nearby(parameters[divisor], corner[divisor]), reverse=True):
        grade, awkward = least_aligned(count)
        # The slow kernel takes more memory with more heads, so fewer are worth a look only if they are more awkward.
        is_more = count > corner[divisor] and grade < _FULL_ALIGNMENT
        if count != corner[divisor] and (is_more or grade < reached):
            reached = min(reached, grade)
            points = [changed(changed(corner, divisor, count), size, value) for value in awkward]
            yield Suspicion((size, divisor, grade), points)


def _larger_with_another_divisor(
    parameters: Sequence[Parameter], size: int, divisor: int, corner: Point
) -> Iterator[Suspicion]:
    """12 heads keep the width at 480, where 8 allow 512."""
    counts = sorted(_nearby(parameters[divisor], corner[divisor]), reverse=True)
    ruled_out = itertools.takewhile(
        lambda value: value > corner[size] and value % corner[divisor],
        _nearby(parameters[size], parameters[size].ends[1]),
    )
    pairs = [(value, count) for value in ruled_out for count in counts if value % count == 0][:_MOST_NEARBY]
    if pairs:
        points = [changed(changed(corner, divisor, count), size, value) for value, count in pairs]
        yield Suspicion((size, divisor, "larger"), points)


def _nearby(parameter: Parameter, value: float) -> list[int]:
    """Its positive values, nearest first, from ``value`` itself."""
    levels = parameter.levels or ()
    at = bisect.bisect_left(levels, value)
    near = (levels[index] for index in range(max(0, at - _MOST_NEARBY), min(len(levels), at + _MOST_NEARBY)))
    return sorted((level for level in near if level > 0), key=lambda level: (abs(level - value), -level))[:_MOST_NEARBY]


def _alignment(value: float) -> int:
    """The largest power of two that divides it."""
    return int(value) & -int(value)


def _grade(value: float) -> int:
    """Below what any kernel asks for, one misalignment is as bad as another."""
    alignment = min(_alignment(value), _FULL_ALIGNMENT)
    return alignment if alignment >= _FLOAT32_ALIGNMENT else 1


def _is_whole(parameter: Parameter) -> bool:
    if parameter.levels is None:
        return False
    known = parameter.levels if parameter.is_choice else (parameter.levels[0], parameter.levels[1])
    return all(is_number(value) and value == int(value) for value in known)

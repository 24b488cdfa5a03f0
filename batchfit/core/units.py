"""Byte counts as people write and read them."""

import math
import numbers
import re

from batchfit.core.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e\d+)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes)?")


def parse_bytes(value: object, argument: str) -> int:
    """Read a size. "GB" is decimal; "GiB", "Gi" and a bare "g" are binary, as in Docker and Slurm."""
    amount = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, suffix = match.groups()
        amount = float(number) * (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if not math.isfinite(amount) or amount <= 0:
        raise InputError(f'{argument} must be a positive number of bytes or a size such as "8GiB", not {value!r}.')
    if amount < MIB:
        raise InputError(f'{argument}={value!r} is under 1 MiB. Plain numbers are bytes; write a unit, as in "8GiB".')
    return int(amount)


def format_bytes(count: float | None) -> str:
    if count is None:
        return "unknown"
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.0f} MiB"
    return f"{count / KIB:.0f} KiB" if count >= KIB else f"{count:.0f} B"

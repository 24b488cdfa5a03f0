"""The rows of the page's table of modules: those that hold the most, with a stack's like blocks together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from batchfit.core.records import ModuleMemory, Phase, StepMemory

_MOST_ROWS = 10
_SMALLEST_SHARE = 0.01  # of the largest row
_LAST_NUMBER = re.compile(r"((?:.*\.)?)(\d+)((?:\.\D[^.]*)*)")
_ALIKE = 0.1  # blocks whose totals are this close


@dataclass(frozen=True)
class ModuleRow:
    name: str
    detail: str
    parts: dict[str, int]  # by the plot's layers
    is_module: bool = True

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())


def module_rows(step: StepMemory, runtime_bytes: int) -> list[ModuleRow]:
    groups = sorted(_groups(step.modules), key=lambda group: -sum(module.total_bytes for module in group))
    rows = [ModuleRow(*_label(group), _parts(group)) for group in groups[:_MOST_ROWS]]
    rows = [row for row in rows if row.total_bytes >= _SMALLEST_SHARE * rows[0].total_bytes]
    if others := [module for group in groups[len(rows) :] for module in group]:
        label = f"{len(others)} smaller modules" if len(others) > 1 else "1 smaller module"
        rows.append(ModuleRow(label, "", _parts(others), False))
    if rest := _outside_bytes(step, runtime_bytes):
        rows.append(ModuleRow("outside the modules", "the batch, the loss, workspaces", {"activations": rest}, False))
    return rows


def _outside_bytes(step: StepMemory, runtime_bytes: int) -> int:
    """As the backward pass begins, when every module's activations are alive."""
    starts = [now for was, now in zip(step.moments, step.moments[1:], strict=False) if was.phase != now.phase]
    levels = [moment.used_bytes - moment.gradients_bytes for moment in starts if moment.phase == Phase.BACKWARD]
    if not any(module.activations_bytes for module in step.modules):
        return 0
    held = runtime_bytes + step.weights_bytes + step.optimizer_bytes + _parts(step.modules)["activations"]
    return max(0, max(levels, default=0) - held)


def _groups(modules: Sequence[ModuleMemory]) -> list[list[ModuleMemory]]:
    by_kind: dict[object, list[list[ModuleMemory]]] = {}
    for module in sorted(modules, key=lambda module: -module.total_bytes):
        match = _LAST_NUMBER.fullmatch(module.name)
        groups = by_kind.setdefault((match[1], match[3], module.class_name) if match else module.name, [])
        if not (match and groups and module.total_bytes >= (1 - _ALIKE) * groups[-1][0].total_bytes):
            groups.append([])
        groups[-1].append(module)
    return [group for groups in by_kind.values() for group in groups]


def _label(group: Sequence[ModuleMemory]) -> tuple[str, str]:
    first = group[0]
    if len(group) == 1:
        return first.name or "the model itself", first.class_name
    matches = [match for module in group if (match := _LAST_NUMBER.fullmatch(module.name))]
    numbers = sorted(int(match[2]) for match in matches)
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        which = f"{numbers[0]}–{numbers[-1]}"
    else:
        which = ", ".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "…", numbers[-1]]))
    return f"{matches[0][1]}[{which}]{matches[0][3]}", f"{len(group)} × {first.class_name}"


def _parts(modules: Sequence[ModuleMemory]) -> dict[str, int]:
    return {
        "weights": sum(module.weights_bytes for module in modules),
        "optimizer": sum(module.optimizer_bytes for module in modules),
        "gradients": sum(module.gradients_bytes for module in modules),
        "activations": sum(module.activations_bytes or 0 for module in modules),
    }

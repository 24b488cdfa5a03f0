"""Private parts of Hydra's override parser."""

from typing import Any


def choices_of(override: Any) -> list[object]:
    return [type(override)._convert_value(item) for item in override.value().list]

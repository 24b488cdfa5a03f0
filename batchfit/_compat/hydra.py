"""Private parts of Hydra's override parser and config loader."""

from typing import Any


def choices_of(override: Any) -> list[object]:
    return [type(override)._convert_value(item) for item in override.value().list]


def config_loader(folder: str) -> Any:
    """``hydra.compose`` needs Hydra's global state, which a caller may be using, and refuses a sweep's open groups."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.utils import create_config_search_path

    return ConfigLoaderImpl(create_config_search_path(folder))

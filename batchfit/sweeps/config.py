"""The dict that a factory is given."""

from collections.abc import Mapping
from typing import Any

_ABSENT: Any = object()


class Config(dict[str, Any]):
    """``config["model.width"]`` and ``config["model"]["width"]`` find the same value, however it is stored.

    Every way to look a key up goes through indexing. Otherwise a factory's default would silently stand in for the
    swept value, and another model would be sized.
    """

    def __getitem__(self, key: Any) -> Any:
        stored = super().get(key, _ABSENT)
        if isinstance(key, str) and (stored is _ABSENT or isinstance(stored, dict)):
            if dotted := {name.removeprefix(f"{key}."): super(Config, self).get(name) for name in self._under(key)}:
                return Config(self._nested(key) | dotted)
            stored = self._in_a_group(key) if stored is _ABSENT else stored
        if stored is _ABSENT:
            raise KeyError(key)
        # Other groups stay plain dicts, which are all that OmegaConf and safe YAML accept.
        return Config(stored) if type(stored) is dict and _has_dotted_keys(stored) else stored

    def __contains__(self, key: object) -> bool:
        return self.get(key, _ABSENT) is not _ABSENT

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def pop(self, key: Any, default: Any = _ABSENT) -> Any:
        value = self[key] if default is _ABSENT else self.get(key, default)
        for name in (key, *self._under(key)):
            super().pop(name, None)
        return value

    def copy(self) -> "Config":
        return Config(self)

    def __or__(self, other: Any) -> Any:
        return Config({**self, **other}) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return Config({**other, **self}) if isinstance(other, Mapping) else NotImplemented

    def _under(self, key: object) -> list[str]:
        return [name for name in self if isinstance(name, str) and name.startswith(f"{key}.")]

    def _nested(self, key: str) -> dict[str, Any]:
        group = super().get(key) if super().__contains__(key) else self._in_a_group(key)
        return group if isinstance(group, dict) else {}

    def _in_a_group(self, key: str) -> Any:
        for name, group in self.items():
            if isinstance(group, dict) and key.startswith(f"{name}."):
                value = Config(group).get(key.removeprefix(f"{name}."), _ABSENT)
                if value is not _ABSENT:
                    return value
        return _ABSENT


def _has_dotted_keys(group: dict[Any, Any]) -> bool:
    return any("." in str(key) or (isinstance(value, dict) and _has_dotted_keys(value)) for key, value in group.items())

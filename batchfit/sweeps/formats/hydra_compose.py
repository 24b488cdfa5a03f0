"""Compose a run's configuration with Hydra, as the application's own launcher would."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchfit._compat.hydra import config_loader
from batchfit.core.errors import InputError
from batchfit.report.preflight_text import unresolved_value
from batchfit.report.text import first_line
from batchfit.sweeps.config import Config
from batchfit.sweeps.formats.hydra import plain
from batchfit.sweeps.formats.hydra_files import Place

# Hydra is given the file as batchfit has read it, under this name.
_STORED = "batchfit_sweep_file"


class MissingConfigError(InputError):
    """The application may register that config as it is imported."""


@dataclass(frozen=True)
class HydraComposer:
    place: Place
    document: dict[str, Any]
    override_keys: dict[str, str] = field(default_factory=dict)  # by parameter, with their + or ~
    registered: object = None  # the caller's structured configs and resolvers
    digest: str = ""
    derived: dict[str, bool] = field(default_factory=dict)

    def compose(self, config: Config) -> tuple[Config, list[str]]:
        from hydra.core.hydra_config import HydraConfig
        from hydra.core.singleton import Singleton
        from hydra.core.utils import setup_globals

        if self.registered:
            Singleton.set_state(self.registered)
        setup_globals()
        composed = self.load(config)
        # A launcher fills these in for each job, and interpolations refer to them.
        composed.hydra.job.id = "0"
        composed.hydra.job.num = 0
        composed.hydra.runtime.output_dir = os.getcwd()
        HydraConfig.instance().set_config(composed)
        unresolved: list[str] = []
        return Config(_resolved(composed, "", unresolved)), unresolved

    def load(self, values: Mapping[str, object] | None) -> Any:
        """With no values it is the config that the sweeper starts from, where a swept group may still be open."""
        from hydra.errors import MissingConfigException
        from hydra.types import RunMode

        place = self.place
        overrides = []
        if place.group:
            overrides.append(f"{'' if place.is_listed else '+'}{place.group}={_STORED}")
        if values is not None:
            overrides += [f"{key}={as_override(values[name])}" for name, key in self.override_keys.items()]
        mode = RunMode.MULTIRUN if values is None else RunMode.RUN
        try:
            with warnings.catch_warnings(), self._stored():
                warnings.simplefilter("ignore")  # about Hydra's versions; the application shows them
                return config_loader(place.folder).load_configuration(place.primary or _STORED, overrides, mode, False)
        except Exception as error:
            said = str(error).partition("Config search path")[0] or first_line(str(error.__cause__))
            kind = MissingConfigError if isinstance(error, MissingConfigException) else InputError
            raise kind(f"Hydra cannot compose it: {' '.join(said.replace(_STORED, place.name).split())}") from None

    def options_of(self, group: str) -> list[str]:
        return config_loader(self.place.folder).get_group_options(group)

    @contextlib.contextmanager
    def _stored(self) -> Iterator[None]:
        from hydra.core.config_store import ConfigStore

        store = ConfigStore.instance()
        store.store(_STORED, self.document, self.place.group, self.place.package)
        try:
            yield
        finally:
            folder = store.repo
            for part in self.place.group.split("/") if self.place.group else ():
                folder = folder[part]
            del folder[f"{_STORED}.yaml"]


def as_override(value: object) -> str:
    """In Hydra's grammar. Text is quoted, so that "16" or "a,b" stays one text."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, Sequence):
        return f"[{','.join(map(as_override, value))}]"
    return "null" if value is None else repr(value)


def _resolved(node: Any, prefix: str, unresolved: list[str]) -> dict[str, Any]:
    """Value by value: Hydra resolves only what is read, so one that cannot be resolved need not stop a run."""
    from omegaconf import OmegaConf

    values = {}
    for key, written in plain(node).items():
        if OmegaConf.is_missing(node, key) or (not prefix and key == "hydra"):
            continue
        try:
            value = node[key]
            if isinstance(written, dict):
                value = _resolved(value, f"{prefix}{key}.", unresolved)
            values[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except Exception as error:
            values[key] = written
            unresolved.append(unresolved_value(f"{prefix}{key}", first_line(str(error))))
    return values

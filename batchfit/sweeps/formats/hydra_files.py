"""Where a file stands in a Hydra config folder: it is a primary config, or a group's option that extends one."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from batchfit.core.errors import InputError
from batchfit.sweeps.document import read_document, read_text

_MOST_GROUP_DEPTH = 3  # further up, a folder of YAML files is hardly this one's config


@dataclass(frozen=True)
class Place:
    folder: str  # Hydra's config_path
    name: str
    package: str | None = None  # from the file's "# @package" line
    group: str | None = None
    primary: str | None = None  # the config that it extends, if it has a group
    is_listed: bool = False  # whether that config's defaults name the group


def place_of(file: Path, document: Mapping[str, object]) -> Place:
    """An experiment's file is run as ``experiment=name``, and means little without the config above it."""
    file = file.absolute()
    header = re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", read_text(file))
    alone = Place(str(file.parent), file.stem, header and header[1])
    if alone.package != "_global_" or any((file.parent / group).is_dir() for group in _relative_groups(document)):
        return alone
    for folder in file.parents[1 : 1 + _MOST_GROUP_DEPTH]:
        group = file.parent.relative_to(folder).as_posix()
        configs = _primary_configs(folder)
        listing = [name for name, groups in configs.items() if group in groups]
        found = listing or list(configs)
        if len(found) > 1:
            raise InputError(
                f"could extend {' or '.join(found)} in {folder}. Check a file beside them that says which, "
                f"with `defaults: [{found[0]}, {'override ' if listing else ''}{group}: {file.stem}]`."
            )
        if found:
            return Place(str(folder), file.stem, alone.package, group, found[0], bool(listing))
    return alone


def _primary_configs(folder: Path) -> dict[str, list[str]]:
    """Each with the groups in its defaults."""
    found = {}
    for file in sorted(folder.glob("*.yaml")):
        with contextlib.suppress(InputError):
            document = read_document(file)
            if isinstance(document, Mapping) and (isinstance(document.get("defaults"), list) or file.stem == "config"):
                found[file.stem] = _relative_groups(document)
    return found


def _relative_groups(document: Mapping[str, object]) -> list[str]:
    defaults = document.get("defaults")
    entries = [entry for entry in defaults if isinstance(entry, Mapping)] if isinstance(defaults, list) else []
    keys = [str(key).removeprefix("optional ").partition("@")[0] for entry in entries for key in entry]
    return [key for key in keys if not key.startswith(("/", "override "))]

"""``batchfit find`` and ``batchfit demo``."""

import argparse
from typing import Any

from batchfit.api import find_batch_size
from batchfit.core.files import check_writable, write_whole
from batchfit.core.settings import Settings
from batchfit.factory import call_factory, load_factory
from batchfit.runners.process.template import shared_template

_SETTINGS = ("memory_limit", "margin", "mode", "target_batch_size", "max_size", "multiple_of", "world_size")


def run_find(arguments: argparse.Namespace) -> bool:
    options = _options(arguments)
    with shared_template():  # it imports while this process does
        return _find(call_factory(load_factory(arguments.factory)) | options, arguments)


def run_demo(arguments: argparse.Namespace) -> bool:
    options = _options(arguments)
    with shared_template():
        from batchfit.cli.demo import demo_arguments

        return _find(demo_arguments(options.get("device")) | options, arguments)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, checked before the slow imports."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    Settings(**{name: given[name] for name in _SETTINGS if name in given})
    check_writable(arguments.json, "--json")
    options = {name: given[name] for name in (*_SETTINGS, "device", "precision") if name in given}
    return options | ({"progress": False} if arguments.quiet else {})


def _find(call: dict[str, Any], arguments: argparse.Namespace) -> bool:
    result = find_batch_size(**call)
    print(result)
    if arguments.json:
        write_whole(arguments.json, result.to_json() + "\n")
    return True

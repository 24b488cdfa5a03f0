"""Each folder here holds what a release wrote, and its public names. They must go on working."""

import importlib
import inspect
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import batchfit
from batchfit.cli import main
from batchfit.core import schema

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
SURFACE = [entry for folder in RELEASES for entry in json.loads((folder / "surface.json").read_text()).items()]


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new and type(old) is type(new)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("kind", "name"), [(batchfit.Result, "result.json"), (batchfit.Preflight, "preflight.json")])
def test_stored_json_opens_whole_and_prints(folder, kind, name):
    stored = json.loads((folder / name).read_text())
    opened = kind.from_json((folder / name).read_bytes())
    assert is_within(stored, json.loads(opened.to_json()))
    assert str(stored.get("batch_size") or stored["safe_micro_batch_size"]) in str(opened)


def test_a_stored_key_outlives_a_renamed_field():
    @dataclass
    class Renamed:
        size: int
        accumulation_steps: int
        world_size: int

    renamed = replace(schema.PLAN, make=Renamed, derived=(), attributes={"micro_batch_size": "size"})
    stored = {"micro_batch_size": 8, "accumulation_steps": 2, "world_size": 1}
    assert renamed.read(stored) == Renamed(8, 2, 1)
    assert renamed.write(Renamed(8, 2, 1)) == stored


@pytest.mark.parametrize(("name", "arguments"), SURFACE, ids=[name for name, _ in SURFACE])
def test_names_arguments_and_flags_remain(name, arguments, capsys):
    if name.startswith("$"):
        with pytest.raises(SystemExit):
            main([name.split()[-1], "--help"])
        assert set(arguments) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        return
    found = importlib.import_module("batchfit")
    for part in name.split(".")[1:]:
        found = getattr(found, part)
    if arguments:
        parameters = list(inspect.signature(found).parameters.values())
        assert [parameter.name for parameter in parameters[: len(arguments)]] == arguments
        assert all(added.default is not added.empty for added in parameters[len(arguments) :])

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
STORED = sorted(file for folder in RELEASES for file in folder.glob("*.json") if file.stem != "surface")


def kind_of(file):
    return getattr(batchfit, file.stem.partition("-")[0].capitalize())


def opened_with(name, path, value):
    file = Path(__file__).with_name("95a55ad") / f"{name}.json"
    holder = stored = json.loads(file.read_text())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return kind_of(file).from_json(json.dumps(stored))


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new and type(old) is type(new)


@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_stored_json_opens_whole_and_prints(file):
    stored, opened = json.loads(file.read_text()), kind_of(file).from_json(file.read_bytes())
    assert is_within(stored, json.loads(opened.to_json()))
    size = stored.get("batch_size") or stored.get("safe_micro_batch_size") or stored["ranges"][0]["batch_size"]
    assert str(size) in str(opened)


@pytest.mark.parametrize("value", ["64", -1, 0, None, 6.5, True, [8]])
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("result", ["batch_size"]),
        ("result", ["plan", "accumulation_steps"]),
        ("result", ["trials", 0, "batch_size"]),
        ("buckets", ["ranges", 0, "batch_size"]),
    ],
)
def test_a_size_that_is_none_is_refused_by_name(name, path, value):
    with pytest.raises(batchfit.BatchFitError, match=path[-1]):
        opened_with(name, path, value)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("result", ["plan"], None),
        ("result", ["warnings"], "text"),
        ("result", ["peak_bytes"], "1 GiB"),
        ("result", ["trials", 0, "seconds"], None),
        ("result-program", ["coverage", "reached_end"], "yes"),
        ("advice", ["options", 0, "batch_size"], "64"),
        ("preflight", ["safe_micro_batch_size"], -1),
        ("preflight", ["configs"], None),
    ],
)
def test_so_is_any_field_of_another_type(name, path, value):
    with pytest.raises(batchfit.BatchFitError, match=path[-1]):
        opened_with(name, path, value)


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

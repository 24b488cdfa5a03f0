"""Results are taken up again only while the code that gave them is unchanged."""

import sys
from pathlib import Path

import pytest

import batchfit
from batchfit.sweeps import api, check
from tests.support.small import raising
from tests.sweeps.test_exploration import FIXED, SPACE, calls, run, simulated_search  # noqa: F401

GRID = SPACE | FIXED | {"width": {"values": [16, 32, 48]}, "batch_size": {"value": 64}}
FACTORY = """
import importlib
import shop_helpers
from .parts import layers

def step(model, batch):
    from .parts.late import loss

def build(config):
    importlib.import_module("shop" + ".by_name")
    return config, None
"""
USED = {
    "shop/__init__.py": "",
    "shop/job.py": FACTORY,
    "shop/by_name.py": "",
    "shop/parts/layers.py": "",  # in a namespace package
    "shop/parts/late.py": "import shop.deep",  # only a trial's worker would import these two
    "shop/deep.py": "",
    "shop_helpers.py": "",
}


def forget_project():
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]


@pytest.fixture
def interrupted(in_tmp_path, monkeypatch, calls):  # noqa: F811
    """A project outside the working folder, as when it is installed, with two of three configurations checked."""
    for name, text in (USED | {"shop/unused.py": ""}).items():
        Path("src", name).parent.mkdir(parents=True, exist_ok=True)
        Path("src", name).write_text(text)
    Path("runs").mkdir()
    monkeypatch.chdir("runs")
    monkeypatch.syspath_prepend(in_tmp_path / "src")

    def search(arguments, **named):
        error = {32: batchfit.WorkloadError("crash"), 48: KeyboardInterrupt()}.get(arguments["model"]["width"])
        return raising(error)() if error else simulated_search(arguments, **named)

    api._executor().width = 1
    monkeypatch.setattr(check, "_search", search)
    with pytest.raises(KeyboardInterrupt):
        run(GRID, "shop.job:build", json_path="report.json")
    monkeypatch.setattr(check, "_search", simulated_search)
    forget_project()
    calls.clear()
    yield in_tmp_path / "src"
    forget_project()


@pytest.mark.parametrize("edited", [*USED, "shop/unused.py"])
def test_an_edit_to_any_module_that_the_factory_uses_starts_again(interrupted, calls, edited):  # noqa: F811
    with open(interrupted / edited, "a") as file:
        file.write("\nEDITED = True\n")
    report = run(GRID, "shop.job:build", json_path="report.json")
    checked_again = [arguments[0][0]["width"] for arguments in calls if len(arguments) == 1]
    # The one that crashed is always tried again.
    assert checked_again == ([16, 32, 48] if edited in USED else [32, 48])
    assert (report.verdict, report.sources) == ("fits", {})

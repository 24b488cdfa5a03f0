"""A simulated attention that keeps its scores unless each head's width is aligned, judged against the whole space."""

import pytest

import batchfit
from batchfit.core.sweep_records import SafeSizeCoverage
from batchfit.sweeps.formats import read_space
from tests.sweeps import test_exploration
from tests.sweeps.test_exploration import BUDGET, calls, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("calls")


def per_sample(config):
    heads, length = config.get("heads", 8), config.get("length", 64)
    scores = 40 * heads if config["width"] // heads % config.get("alignment", 4) else 0
    padding = 1.3 if length % 8 else 1
    return (config["width"] + scores) * padding * length * config["layers"] * 20


def factory(config):
    if config["width"] % config.get("heads", 8):
        raise ValueError("heads must divide the width")
    return config, None


def stepped(step, most):
    return {"distribution": "q_uniform", "q": step, "min": step, "max": most}


REST = {"layers": {"min": 1, "max": 8}, "lr": {"values": [0.1, 0.2]}, "batch_size": {"value": 4096}}
SPACES = {
    "the next width down": {"heads": {"values": [4, 6, 8]}, "width": stepped(16, 512)},
    "heads that the space does not name": {"width": {"min": 8, "max": 512}},
    "only with fewer heads": {"heads": {"values": [4, 8, 12]}, "width": stepped(16, 768)},
    "more heads than the corner allows": {"heads": {"values": [4, 6]}, "width": stepped(4, 512)},
    "half precision": {"width": stepped(32, 512), "alignment": {"value": 8}},
    "far down a list": {"width": {"values": [64, 128, 192, 256, 304, 320, 384, 448, 512]}},
    "whole numbers as floats": {"width": stepped(16.0, 512)},
    "two steps at once": {"width": stepped(16, 512), "length": stepped(4, 64)},
    "the narrowest is heavier than the widest": {"heads": {"value": 32}, "width": stepped(32, 1024)},
    "wider with fewer heads": {"heads": {"values": [1, 6]}, "width": stepped(64, 640)},
    "no step": {"width": stepped(64, 512)},
}


@pytest.fixture(autouse=True)
def attention(monkeypatch):
    monkeypatch.setattr(test_exploration, "per_sample", per_sample)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_the_safe_size_is_that_of_the_heaviest_of_all_configurations(space):
    whole = read_space(space | REST)
    configs = [dict(whole.config(point)) for point in whole.every_point()]
    heaviest = max(per_sample(config) for config in configs if config["width"] % config.get("heads", 8) == 0)
    report = run(space | REST, factory)
    assert report.safe_micro_batch_size == int(0.95 * BUDGET / heaviest)
    assert len(report.configs) <= 30
    assert sum(checked.role == "sample" for checked in report.configs) >= 8


def test_the_report_names_the_step_and_how_much_was_checked():
    report = run(SPACES["the next width down"] | REST, factory)
    assert report.warnings[0].startswith("Memory steps up: width=496 takes 59% more than width=512,")
    shapes = [(c.config["heads"], c.config["width"], c.config["layers"]) for c in report.configs]
    refused = {shape for shape in shapes if shape[1] % shape[0]}
    measured = len(set(shapes) - refused)
    assert report.safe_size_coverage == SafeSizeCoverage(
        ["heads", "width", "layers"], 3 * 32 * 8, measured, len(refused), 1, []
    )
    assert f"{measured} of {768 - len(refused)} combinations" in str(report)
    assert batchfit.Preflight.from_json(report.to_json()) == report


def test_a_grid_that_is_checked_whole_says_so():
    report = run({"width": {"values": [12, 16, 32]}, **REST, "layers": {"value": 1}}, factory)
    assert "4 of 4 combinations (100%, without 2 found invalid) of width, lr" in str(report)

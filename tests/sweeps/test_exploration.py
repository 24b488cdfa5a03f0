"""Which configurations are checked, and what is concluded, against a simulated device."""

import random
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

import batchfit
from batchfit.sweeps import api, check

BUDGET = 10**9
SPACE = {
    "heads": {"values": [4, 6]},
    "width": {"distribution": "q_uniform", "q": 16, "min": 16, "max": 512},
    "patch": {"min": 4, "max": 32},
    "groups": {"values": [1, 2, 3]},
    "attention": {"values": ["flash", "<script>naive</script>", "linear"]},
    "lr": {"min": 0.0, "max": 1.0},
    "batch_size": {"values": [64, 256, 1024]},
    "constant": {"value": "kept"},
}


def per_sample(config):
    """Smaller patches are heavier, and so is the middle value of groups."""
    extra = (2 if "naive" in config["attention"] else 1) * (1.5 if config["groups"] == 2 else 1)
    return config["width"] * (1 + config["heads"] / 10) * 30_000 / config["patch"] * extra


def factory(config):
    assert config["constant"] == "kept"
    if config["width"] % config["heads"]:
        raise SystemExit("heads must divide the width")
    return config, None


def simulated_search(arguments, **_):
    cost, target = per_sample(arguments["model"]), arguments["target_batch_size"]
    if (most := int(0.95 * BUDGET / cost)) < 1:
        raise batchfit.DoesNotFitError("too large")
    plan = batchfit.plan_batches(target, most) if target else batchfit.Plan(min(most, arguments["max_size"]))
    size = plan.micro_batch_size
    trials = [
        batchfit.Trial(n, batchfit.core.records.Outcome.FIT, phase_bytes={"forward": int(n * cost)})
        for n in (size + 1, size)
    ]
    return batchfit.Result(
        size, size, "memory", True, plan, trials, [], peak_bytes=int(size * cost), budget_bytes=BUDGET
    )


@pytest.fixture
def calls(monkeypatch):
    made = []

    def call(function, *arguments):
        made.append(arguments)
        return function(*arguments, None)

    executor = SimpleNamespace(width=2, call=call, cancel=lambda: None, close=lambda: None)
    monkeypatch.setattr(api, "_executor", lambda *_: executor)
    monkeypatch.setattr(check, "_search", simulated_search)
    return made


def run(space=SPACE, factory=factory, **options):
    return batchfit.preflight(space, factory, progress=False, **options)


def test_directions_are_measured_and_the_safe_size_is_the_true_worst_corners(calls):
    report = run()
    assert len(report.configs) <= 30
    assert {
        e.parameter: e.direction for e in report.effects if e.parameter in ("patch", "groups", "attention", "lr")
    } == {
        "patch": "down",
        "groups": "varies",
        "attention": "varies",
        "lr": "none",
    }
    assert [(c.verdict, c.config["heads"], c.config["width"]) for c in report.configs[:2]] == [
        ("invalid", 6, 512),
        ("fits", 4, 512),
    ]
    worst = {"heads": 6, "width": 480, "patch": 4, "groups": 2, "attention": "naive"}
    assert report.safe_micro_batch_size == int(0.95 * BUDGET / per_sample(worst))
    assert report.verdict == "needs_plan"


def test_the_failing_share_is_estimated_from_the_sample(calls):
    space = api.read_space(SPACE)
    draws = [space.config(space.sample(1, seed)[0]) for seed in random.Random(0).sample(range(10**6), 4000)]
    valid = [config for config in draws if config["width"] % config["heads"] == 0]
    truth = sum(config["batch_size"] * per_sample(config) > 0.95 * BUDGET for config in valid) / len(valid)
    report = run(max_configs=150)
    assert report.failing_share == pytest.approx(truth, abs=0.07)
    assert report.failing_share_range[0] <= truth <= report.failing_share_range[1]


FIXED = {
    "heads": {"value": 4},
    "patch": {"value": 4},
    "groups": {"value": 1},
    "attention": {"value": "flash"},
    "lr": {"value": 0},
}


def test_a_small_grid_is_checked_whole(calls):
    report = run(SPACE | FIXED | {"width": {"values": [16, 512]}})
    assert (len(report.configs), report.failing_share, report.failing_share_range) == (6, 2 / 6, [2 / 6, 2 / 6])


def test_no_size_is_safe_when_a_configuration_fits_at_none(calls):
    report = run(SPACE | FIXED | {"width": {"values": [16, 10**6]}})
    assert (report.verdict, report.safe_micro_batch_size) == ("does_not_fit", None)


def test_if_no_configuration_is_valid_that_is_an_error(calls):
    with pytest.raises(ValueError, match=r"No configuration.*ZeroDivisionError"):
        run(factory=lambda config: 1 / 0)


def test_a_space_without_a_batch_size_takes_the_loaders_or_the_option(calls):
    space = {name: spec for name, spec in (SPACE | FIXED | {"width": {"value": 16}}).items() if name != "batch_size"}
    assert run(space, lambda config: (config, SimpleNamespace(batch_size=7))).configs[0].batch_size == 7
    assert run(space, batch_size=9).configs[0].batch_size == 9
    with pytest.raises(ValueError, match="--batch-size"):
        run(space)


def test_an_interrupted_check_keeps_its_measurements_and_resumes(calls, monkeypatch, tmp_path):
    whole, path = run(), tmp_path / "report.json"
    uninterrupted = len(calls)
    calls.clear()

    def interrupted(*arguments, **named):
        if len(calls) > 12:
            raise KeyboardInterrupt
        return simulated_search(*arguments, **named)

    monkeypatch.setattr(check, "_search", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(json_path=path)
    partial = batchfit.Preflight.from_json(path.read_text())
    assert not partial.complete
    assert len(partial.configs) >= 10

    monkeypatch.setattr(check, "_search", simulated_search)
    calls.clear()
    assert run(json_path=path) == whole == batchfit.Preflight.from_json(path.read_text())
    assert len(calls) <= uninterrupted - 9


def test_the_page_labels_round_figures_and_gives_every_value_beside_the_verdict(calls):
    page = run(SPACE | FIXED | {"width": {"values": [16, 512]}, "lr": {"values": [0, 1]}}).to_html()
    # The heaviest takes 512 * 1.4 * 30,000 / 4 * 1024 bytes, or 5.1 GiB.
    assert re.findall(r'dy="4" text-anchor="end">([^<]*)', page)[:4] == ["0", "2", "4", "6"]
    first_row = re.findall(r'<td data-name="([^"]*)"[^>]*>([^<]*)', page)[:7]
    assert [first_row[0], *first_row[5:]] == [("verdict", "fits"), ("width", "16"), ("lr", "0")]


def test_the_page_is_self_contained_and_a_configurations_text_stays_text(calls):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(run().to_html())
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & attributes.keys()]
    plotted = {attributes["aria-label"].removeprefix("Memory against ") for tag, attributes in tags if tag == "svg"}
    assert {"patch", "attention", "batch_size"} <= plotted
    assert "lr" not in plotted

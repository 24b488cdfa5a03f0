import re
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from batchfit import Result, Trial
from batchfit.cli import main
from batchfit.core.records import MemoryUse, ModuleMemory, Moment, Outcome, StepMemory
from batchfit.report.module_rows import module_rows
from batchfit.report.result_plots import size_plot, step_plot

MIB = 1 << 20
STORED = Result.from_json((Path(__file__).parents[1] / "released/64104fb/result.json").read_text())
HOSTILE = '</title></style><script>alert("x")</script>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def step_of(name="head"):
    levels = [
        ("forward", 400, 0),
        ("forward", 700, 0),
        ("backward", 1000, 0),
        ("optimizer", 600, 100),
        ("loading", 400, 100),
    ]
    moments = [Moment(phase, name, used * MIB, gradients * MIB) for phase, used, gradients in levels]
    blocks = [ModuleMemory(f"layers.{index}", "Block", 10 * MIB, 10 * MIB, 20 * MIB, 50 * MIB) for index in range(6)]
    head = ModuleMemory(name, name, 40 * MIB, 40 * MIB, 80 * MIB, 250 * MIB)
    return StepMemory(moments, [head, *blocks], 100 * MIB, 200 * MIB)


def test_the_page_is_self_contained_and_users_text_stays_text():
    failed = Trial(300, Outcome.ERROR, message=HOSTILE)
    texts = {"warnings": [HOSTILE, "caf\udce9.pt"], "assumptions": [HOSTILE], "device": HOSTILE}
    result = replace(STORED, trials=[*STORED.trials, failed], memory=MemoryUse(step=step_of(HOSTILE)), **texts)
    html = result.to_html()
    page = Page(html.encode().decode())
    assert page.text.count(HOSTILE) > 8
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import", html)
    assert Result.from_json(result.to_json()).to_html() == html


def test_a_notebook_gets_the_same_picture_with_styles_that_reach_nothing_else():
    result = replace(STORED, memory=MemoryUse(step=step_of()))
    part = result._repr_html_()
    assert part.strip() in result.to_html()
    assert not {"html", "body"} & set(Page(part).tags)
    style = re.sub(r"/\*.*?\*/|:is\(.*?\)", "", re.search(r"<style>(.*)</style>", part, re.DOTALL)[1])
    selectors = [one for rule in re.findall(r"([^{}]+)\{", style) for one in rule.split(",")]
    assert len(selectors) > 30
    assert all(".bf-result" in selector or "@container" in selector for selector in selectors)


def test_an_old_result_shows_its_trials_and_says_what_it_lacks():
    text = Page(STORED.to_html()).text
    assert "Validation at size 218: peak 2.96 GiB" in text
    assert "the budget, 3.71 GiB" in text
    assert "no record of a step" in text


def test_a_forward_pass_without_readings_is_said_to_be_missing():
    whole = step_of()
    pages = [
        replace(STORED, memory=MemoryUse(step=step)) for step in (whole, replace(whole, moments=whole.moments[2:]))
    ]
    assert ["forward pass is not drawn" in page.to_html() for page in pages] == [False, True]


def test_a_device_without_figures_gets_a_page_that_says_so():
    trials = [Trial(trial.batch_size, trial.outcome) for trial in STORED.trials]
    assert "reports none" in replace(STORED, trials=trials, peak_bytes=None, budget_bytes=None).to_html()


def test_trials_and_the_budget_are_drawn_to_scale():
    failures = [Trial(300, Outcome.OUT_OF_MEMORY), Trial(4096, Outcome.OUT_OF_MEMORY)]
    plot = size_plot(replace(STORED, trials=[*STORED.trials, *failures]))
    *_, ((fit_x, fit_y), _, _), ((failed_x, failed_y), kind, _) = plot.marks
    assert (100 - fit_y) / (100 - plot.budget) == pytest.approx(STORED.peak_bytes / STORED.budget_bytes, abs=0.001)
    assert fit_x / failed_x == pytest.approx(218 / 300, abs=0.001)
    assert (kind, failed_y < 0, plot.answer, plot.off_scale) == ("failed", True, fit_x, [4096])


def test_the_layers_add_up_to_what_was_in_use():
    plot = step_plot(step_of(), runtime_bytes=50 * MIB)
    assert plot.at_peak == {"weights": 100 * MIB, "optimizer": 200 * MIB, "gradients": 0, "activations": 650 * MIB}
    assert min(y for _, y in plot.layers["activations"]) == plot.peak[1] == plot.axis.at(950 * MIB)
    assert [label for label, _, _ in plot.phases] == ["forward", "backward", "optimizer"]


def test_like_blocks_share_a_row_and_the_largest_row_comes_first():
    rows = [(row.name, row.detail, row.total_bytes // MIB) for row in module_rows(step_of(), 0)]
    assert rows[:2] == [("layers.[0–5]", "6 × Block", 540), ("head", "head", 410)]
    assert (rows[2][0], rows[2][2]) == ("outside the modules", 1000 - 300 - 550)


@pytest.fixture
def factory(in_tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (in_tmp_path / "drawn.py").write_text(
        "from tests.support.small import classifier, labelled\n"
        "def build(): return {'model': classifier(), 'data': labelled(), 'isolation': 'none', 'max_size': 2}"
    )
    return "drawn.py:build"


@pytest.mark.parametrize(
    "words", [["find", "--device", "cpu"], ["estimate", "--gpu", "RTX 3090"]], ids=["find", "estimate"]
)
def test_the_command_writes_the_page(factory, words):
    assert main([*words, factory, "--html", "page.html", "--quiet"]) == 0
    text = Page(Path("page.html").read_text(encoding="utf-8")).text
    assert "the step is fullest" in text
    assert "The modules that hold the most" in text


@pytest.mark.parametrize("command", [["demo"], ["run", "--", "python", "train.py", "{batch_size}"]])
@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--html", "nowhere/page.html"], "--html: the folder nowhere"), (["--html", "a", "--json", "./a"], "both name")],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_search(in_tmp_path, capsys, command, flags, said):
    assert main([command[0], *flags, *command[1:]]) == 2
    assert said in capsys.readouterr().err

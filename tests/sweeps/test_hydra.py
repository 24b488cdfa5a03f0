"""A factory gets what the application's own run would."""

import sys
from pathlib import Path

import pytest

import batchfit
from batchfit.sweeps import api
from batchfit.sweeps.check import Checker
from batchfit.sweeps.formats import read_space
from batchfit.sweeps.resume import fingerprint_of
from tests.sweeps import test_exploration
from tests.sweeps.test_exploration import calls, run  # noqa: F401

hydra = pytest.importorskip("hydra")
omegaconf = pytest.importorskip("omegaconf")

MAIN = """
defaults: [{model: small}, {data: text}, _self_, {experiment: null}]
scale: 2
label: ${model.name}-${model.width}
bs: ${data.batch_size}
"""
FILES = {
    "model/base.yaml": "depth: 2\nhidden: ${model.width}\nshape: ['${..depth}', '${scale}']\n",
    "model/small.yaml": "defaults: [base, _self_]\nname: small\nwidth: 64\n",
    "model/large.yaml": "defaults: [base, _self_]\nname: large\nwidth: 256\ndepth: 8\n",
    "data/text.yaml": "batch_size: 32\n",
    "data/images.yaml": "batch_size: 8\n",
}


@pytest.fixture(autouse=True)
def conf(in_tmp_path, monkeypatch):
    monkeypatch.setattr(test_exploration, "per_sample", lambda config: 1000)
    for name, text in FILES.items():
        write(name, text)


def write(name, text, params=None):
    file = Path("conf", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text + (f"hydra: {{sweeper: {{params: {params}}}}}\n" if params else ""))
    return file


def given_to_the_factory(space):
    sweep = read_space(space)
    return [sweep.composer.compose(sweep.config(point))[0] for point in sweep.every_point()]


def by_hydra(*overrides):
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base=None):
        return omegaconf.OmegaConf.to_container(hydra.compose("train", list(overrides)), resolve=True)


def test_defaults_groups_and_interpolations_are_composed_for_each_run():
    file = write("train.yaml", MAIN, {"model": "glob(*,exclude=base)", "model.width": "${scale},512", "+tag": "'a,b'"})
    runs = [
        (f"model={name}", f"model.width={width}", "+tag='a,b'") for name in ("large", "small") for width in (2, 512)
    ]
    configs = given_to_the_factory(file)
    assert configs == [by_hydra(*overrides) for overrides in runs]
    assert (configs[1]["label"], configs[1]["model.hidden"], configs[1]["model.shape"]) == ("large-512", 512, [8, 2])


def test_an_experiments_file_extends_the_config_above_it_and_needs_no_plugin():
    write("train.yaml", MAIN)
    text = "# @package _global_\ndefaults: [{override /model: large}%s]\nscale: 3\n"
    write("experiment/plain.yaml", text % "")
    file = write("experiment/search.yaml", text % ", {override /hydra/sweeper: absent}", {"model.width": "16,32"})
    assert given_to_the_factory(file) == [by_hydra("experiment=plain", f"model.width={width}") for width in (16, 32)]
    write("evaluate.yaml", MAIN)
    with pytest.raises(ValueError, match="could extend evaluate or train"):
        read_space(file)
    write("experiment/basic.yaml", text % "", {"model.width": "16"})
    advised = write("which.yaml", "defaults: [train, override experiment: basic]\n")
    assert given_to_the_factory(advised) == [by_hydra("experiment=plain", "model.width=16")]


def test_the_params_may_come_from_the_defaults_and_a_swept_group_may_be_left_open():
    write("sweep.yaml", "", {"model": "small,large"})
    file = write("train.yaml", "defaults:\n  - model: ???\n  - sweep\nscale: 1\n")
    assert [config["model"]["width"] for config in given_to_the_factory(file)] == [64, 256]


@pytest.mark.usefixtures("calls")
def test_the_batch_size_may_come_from_a_group():
    api._executor().width = 1  # real checks have a process each, and do not share Hydra's store
    report = run(write("train.yaml", MAIN, {"data": "text,images"}), lambda config: (config, None))
    assert report.batch_key == "data.batch_size"
    assert [(c.config["data"], c.batch_size) for c in report.configs] == [("text", 32), ("images", 8)]


def test_what_cannot_be_resolved_is_named_and_stops_nothing():
    text = "key: ${oc.env:BATCHFIT_UNSET}\nlater: ???\nout: ${hydra:runtime.output_dir}/x\n"
    sweep = read_space(write("train.yaml", text, {"width": "1,2"}))
    config, warnings = sweep.composer.compose(sweep.config(next(sweep.every_point())))
    assert config == {"key": "${oc.env:BATCHFIT_UNSET}", "out": f"{Path.cwd()}/x", "width": 1}
    assert len(warnings) == 1 and warnings[0].startswith("key could not be resolved")


def test_overrides_alone_may_refer_to_each_other():
    assert given_to_the_factory(["a=1,2", "b=${a}"]) == [{"a": 1, "b": 1}, {"a": 2, "b": 2}]


@pytest.mark.parametrize(
    ("params", "said"),
    [({"model": "small,lrage"}, "Could not find 'model/lrage'"), ({"model.widht": "1,2"}, "override 'model.widht'")],
)
def test_what_hydra_would_refuse_is_refused_by_name(params, said):
    with pytest.raises(ValueError, match=f"train.yaml: .*{said}"):
        read_space(write("train.yaml", MAIN, params))


def test_an_edit_to_a_groups_file_ends_stored_results():
    file = write("train.yaml", MAIN, {"model": "small,large"})

    def fingerprint():
        return fingerprint_of(read_space(file), Checker(print, None, None, {}), 30, 0)

    before = fingerprint()
    assert fingerprint() == before
    write("model/large.yaml", FILES["model/large.yaml"].replace("256", "512"))
    assert fingerprint() != before


APPLICATION = """
import dataclasses, torch
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

Schema = dataclasses.make_dataclass("Schema", [("half", int, 1), ("batch_size", int, 1)])
ConfigStore.instance().store("schema", Schema)
OmegaConf.register_new_resolver("twice", lambda value: 2 * value)

def build(config):
    return dict(model=torch.nn.Linear(4, 2), data=[torch.ones(4)] * 9, isolation="none")
"""


def test_the_applications_own_schema_and_resolvers_are_used_outside_the_callers_process():
    Path("hydra_application.py").write_text(APPLICATION)
    file = write("train.yaml", "defaults: [schema, _self_]\nbatch_size: ${twice:${half}}\n", {"half": "3"})
    report = batchfit.preflight(file, "hydra_application:build", device="cpu", progress=False)
    assert (report.verdict, report.configs[0].batch_size) == ("fits", 6)
    assert "hydra_application" not in sys.modules

import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import batchfit
from batchfit.core.units import parse_bytes
from tests.support.small import classifier, labelled


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("8GiB", 8 << 30),
        ("8 GB", 8 * 10**9),
        ("8g", 8 << 30),
        (" 1.5 gib", 3 << 29),
        ("512Mi", 1 << 29),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_parse(text, count):
    assert parse_bytes(text, "memory_limit") == count


BAD = [
    *(("memory_limit", value) for value in ("8 gigs", "GiB", "-1GiB", "1,5GB", 8, 0.5, True, float("nan"))),
    ("mode", "binary"),
    ("margin", 5),
    ("margin", "0.1"),
    ("task", "test"),
    ("precision", "fp16"),
    ("device", "cuda:x"),
    ("device", "cuda:99"),
    ("isolation", True),
    ("target_batch_size", 0),
    ("max_size", 2.5),
    ("steps", -1),
    ("timeout", 0),
    ("model", "resnet"),
    ("model", lambda width: None),
    ("step", lambda batch: None),
    ("optimizer", "adam"),
    ("optimizer", torch.optim.SGD(classifier().parameters())),
    ("data", []),
    ("data", None),
    ("data", iter([1])),
    ("data", (torch.ones(5, 4), torch.ones(5))),
    ("data", lambda: None),
    ("data", DataLoader(labelled(0))),
    ("val_data", []),
]


@pytest.mark.parametrize(("argument", "value"), BAD)
def test_bad_arguments_are_named_before_any_process_starts(argument, value, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))
    with pytest.raises(ValueError, match=argument) as caught:
        batchfit.find_batch_size(**{"model": classifier(), "data": labelled(), "device": "cpu", argument: value})
    assert isinstance(caught.value, batchfit.BatchFitError)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_sampler": [[0, 1], [2]]}])
def test_a_loader_of_fixed_size_is_shown_the_function_form(options):
    with pytest.raises(ValueError, match="data=lambda batch_size: DataLoader"):
        batchfit.find_batch_size(classifier(), DataLoader(labelled(), **options))


@pytest.mark.parametrize(
    "options", [{"min_size": 9, "max_size": 15, "multiple_of": 8}, {"target_batch_size": 10, "world_size": 4}]
)
def test_contradictory_limits_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        batchfit.find_batch_size(classifier(), labelled(), **options)


def test_import_and_help_need_neither_torch_nor_lightning():
    code = "import sys, batchfit.cli; batchfit.cli.arguments.build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "batchfit" in modules
    assert not {"torch", "lightning", "numpy"} & set(modules)

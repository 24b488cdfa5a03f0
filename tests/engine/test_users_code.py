"""The one test for the user's own code."""

import json
from pathlib import Path

import pytest
import torch

import batchfit
from batchfit.core.users_code import UsersCode, is_users_file


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """As ``pip install --target`` leaves it, with the user's project beside it."""
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/layers.py,sha256=x,1\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "is_users"),
    [("library/layers.py", False), ("single.py", False), ("project/train.py", True), ("library_of_mine.py", True)],
)
def test_what_an_installer_put_on_the_path_is_a_library(on_path, name, is_users):
    assert is_users_file(str(on_path / name)) == is_users


@pytest.mark.parametrize("module", [json, torch, batchfit])
def test_so_are_python_and_installed_packages(module):
    assert not is_users_file(module.__file__)


@pytest.mark.parametrize(
    ("first_to_run", "is_users"), [("library/__main__.py", True), ("train.py", False), (Path(torch.__file__), False)]
)
def test_an_installed_package_is_the_users_only_if_it_is_the_program(on_path, first_to_run, is_users):
    code = UsersCode()
    for file in (json.__file__, on_path / first_to_run, on_path / "library/layers.py"):
        code.note_run(str(file))
    assert code.holds(str(on_path / "library/layers.py")) == is_users

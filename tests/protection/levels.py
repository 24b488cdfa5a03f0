"""The levels of protection, for tests that take each in turn."""

import sys
from functools import cache

import pytest

from batchfit.protection.patching import active_view
from batchfit.runners import isolated_call
from batchfit.runners.process.template import current

LEVELS = ("redirected", "denied", "python")


def run_guarded(function, allowed):
    """In a fork of the tests' template, which spares it the import of torch."""
    return isolated_call.run_guarded(function, allowed, current.get())


@cache
def is_offered(level):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHFIT_PROTECTION", level)
        return run_guarded(lambda: active_view().level, []) == level


def choose(level, monkeypatch):
    if not is_offered(level):
        pytest.skip(f"{sys.platform} offers no such level here")
    monkeypatch.setenv("BATCHFIT_PROTECTION", level)
    return level

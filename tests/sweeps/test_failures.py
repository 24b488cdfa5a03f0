"""Only a factory's refusal is invalid; whatever else goes wrong is a failure of the sweep."""

import pytest

import batchfit
from batchfit.runners.isolated_call import ProcessDiedError
from batchfit.sweeps import api, check
from tests.support.small import raising
from tests.sweeps.test_exploration import FIXED, SPACE, calls, factory, run, simulated_search  # noqa: F401

pytestmark = pytest.mark.usefixtures("calls")
GRID = SPACE | FIXED | {"width": {"values": [16, 32]}, "batch_size": {"value": 64}}


def search_that_raises(monkeypatch, error, when):
    def search(arguments, **named):
        return raising(error)() if when(arguments) else simulated_search(arguments, **named)

    monkeypatch.setattr(check, "_search", search)


@pytest.mark.parametrize(
    ("error", "verdict", "overall"),
    [
        (ValueError("too wide"), "invalid", "fits"),
        (SystemExit(2), "invalid", "fits"),
        (ValueError("this width needs CUDA graphs"), "invalid", "fits"),
        (RuntimeError("CUDA error: unknown error"), "failed", "failed"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "failed", "failed"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), "failed", "failed"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "does_not_fit", "does_not_fit"),
    ],
    ids=str,
)
def test_an_error_inside_the_factory(error, verdict, overall):
    report = run(GRID, lambda config: raising(error)() if config["width"] == 32 else factory(config))
    assert ([checked.verdict for checked in report.configs], report.verdict) == (["fits", verdict], overall)


@pytest.mark.parametrize("error", [batchfit.WorkloadError("it broke"), OSError("it broke"), api.InputError("it broke")])
def test_an_error_after_the_factory_is_named_beside_the_safe_size(monkeypatch, error):
    search_that_raises(monkeypatch, error, lambda arguments: arguments["model"]["width"] == 32)
    report = run(GRID)
    assert (report.verdict, report.safe_micro_batch_size, report.failing_share) == ("failed", 64, 0.5)
    assert report.warnings[0].startswith("The safe size does not cover width=32, which failed: ")
    assert "it broke" in report.warnings[0]
    assert batchfit.Preflight.from_json(report.to_json()) == report


def test_a_corner_that_crashes_stays_in_the_report_and_the_rest_is_still_explored(monkeypatch):
    search_that_raises(
        monkeypatch, batchfit.WorkloadError("crash"), lambda arguments: arguments["model"]["width"] > 400
    )
    report = run()
    assert (report.verdict, len(report.configs)) == ("failed", 30)
    assert all(c.verdict in ("failed", "invalid") for c in report.configs if c.config["width"] > 400)
    assert {effect.parameter: effect.direction for effect in report.effects}["patch"] == "down"
    failed = sum(checked.verdict == "failed" for checked in report.configs)
    assert sum("does not cover" in warning for warning in report.warnings) == failed > 1


def test_a_dead_process_is_put_down_to_the_neighbour_that_killed_it(monkeypatch):
    built = check.call_factory

    def dying(function, config):
        if config["width"] == 480:
            raise KeyboardInterrupt  # nothing in a check catches it, as with a real death
        return built(function, config)

    def call(function, *arguments):
        try:
            return function(*arguments, None)
        except KeyboardInterrupt:
            raise ProcessDiedError("It was killed by SIGSEGV.") from None

    monkeypatch.setattr(check, "call_factory", dying)
    api._executor().call = call
    report = run(SPACE | {"heads": {"value": 6}})
    assert [(c.config["width"], c.verdict) for c in report.configs[:2]] == [(512, "invalid"), (480, "failed")]


def test_a_crash_while_validating_the_safe_size_is_a_failure_too(monkeypatch):
    search_that_raises(
        monkeypatch, batchfit.WorkloadError("crash"), lambda arguments: "accumulation_steps" in arguments
    )
    report = run(GRID)
    assert [checked.verdict for checked in report.configs] == ["fits", "failed"]
    assert (report.verdict, report.safe_micro_batch_size) == ("failed", None)


def test_crashing_everywhere_is_a_report_but_wrong_arguments_everywhere_are_bad_input(monkeypatch):
    search_that_raises(monkeypatch, batchfit.WorkloadError("crash"), lambda _: True)
    report = run()
    assert (report.verdict, report.safe_micro_batch_size) == ("failed", None)
    assert "Reason: crash" in str(report) and "crash" in report.to_html()
    search_that_raises(monkeypatch, api.InputError("precision must be one of"), lambda _: True)
    with pytest.raises(ValueError, match="precision must be one of"):
        run()

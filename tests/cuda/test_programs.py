"""Whole programs, judged by running them to their end."""

import runpy
import sys
from pathlib import Path

import pytest

import batchfit
from benchmarks.programs import SCRIPTS
from tests.support.program_template import forking_programs

PILING = """
import sys, torch
model, kept = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Linear(4096, 256)).cuda(), []
data = torch.utils.data.TensorDataset(torch.zeros(1, 8, 8).expand({samples}, -1, -1))
for epoch in range(4):
    for (x,) in torch.utils.data.DataLoader(data, int(sys.argv[2])):
        output = model(x.cuda())
        output.sum().backward()
        kept.append(output.detach().clone())
"""


def size(script):
    with forking_programs():
        return batchfit.size_program(
            [sys.executable, script, "--batch-size", "{batch_size}"], time_budget=40, progress=False
        )


def run(script, batch_size):
    sys.argv[1:] = ["--batch-size", str(batch_size)]
    try:
        runpy.run_path(script)
    except SystemExit as ending:
        if ending.code:
            raise RuntimeError(ending.code) from None


@pytest.mark.parametrize(
    ("name", "memory_mib"), [pytest.param("step_gpt", 3072, marks=pytest.mark.slow), ("skips_on_error", 2048)]
)
def test_the_size_survives_and_is_close_to_the_largest(gpu, name, memory_mib):
    script = str(SCRIPTS / f"{name}.py")
    result = gpu.run(memory_mib, size, script)
    assert gpu.survives(memory_mib, run, script, result.batch_size)
    assert not gpu.survives(memory_mib, run, script, int(result.batch_size / 0.8))


def test_a_pile_over_the_whole_run_is_counted_at_its_real_length(gpu, tmp_path):
    Path(script := str(tmp_path / "train.py")).write_text(PILING.format(samples=40_000))
    result = gpu.run(2048, size, script)
    assert result.coverage.full_size_steps < 0.7 * 4 * 40_000 / result.batch_size
    assert gpu.survives(2048, run, script, result.batch_size)
    assert not gpu.survives(2048, run, script, int(result.batch_size / 0.6))


def test_a_pile_that_leaves_no_room_is_named(gpu, tmp_path):
    Path(script := str(tmp_path / "train.py")).write_text(PILING.format(samples=500_000))
    with pytest.raises(batchfit.DoesNotFitError, match=r"batch of \S*train.py:6, in kept\. Move them off the device"):
        gpu.run(2048, size, script)


def validate(script, batch_size):
    command = [sys.executable, script, "--batch-size", "{batch_size}"]
    return batchfit.size_program(command, min_size=batch_size, max_size=batch_size, progress=False)


@pytest.mark.slow
def test_a_rare_heavy_step_is_replayed_after_the_short_last_batch(emulated_gpu):
    script = str(SCRIPTS / "gan.py")
    assert not emulated_gpu.survives(3072, run, script, 289)
    with pytest.raises(batchfit.DoesNotFitError, match="fragmentation would end a longer run"):
        emulated_gpu.run(3072, validate, script, 289)

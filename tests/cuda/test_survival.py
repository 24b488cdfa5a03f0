"""Scripts that run out of memory late, each in its own way. Each is sized, and then run to its end."""

import os
import sys
import time
from pathlib import Path

import pytest

import batchfit
from tests.cuda.test_programs import run
from tests.support.program_template import forking_programs

MEMORY_MIB = 4096
slow = pytest.mark.slow


def size(script):
    with forking_programs():
        return batchfit.size_program([sys.executable, script, "--batch-size", "{batch_size}"], progress=False)


def run_in(folder, script, batch_size):
    os.chdir(folder)
    time.sleep = lambda seconds: None  # it stands for arithmetic
    run(script, batch_size)


@pytest.mark.parametrize(
    ("name", "surviving"),
    [
        ("while_curriculum", 110),
        pytest.param("list_slices", 599, marks=slow),
        pytest.param("auto_resume", 170, marks=slow),
        pytest.param("beam_eval", 190, marks=slow),
        pytest.param("multi_scale", 41, marks=slow),
        pytest.param("save_peak", 127, marks=slow),
        pytest.param("slow_samples", 220, marks=slow),
        pytest.param("slow_steps", 210, marks=slow),
        pytest.param("stateful_loader", 230, marks=slow),
        pytest.param("weighted_graphs", 50, marks=slow),
    ],
)
def test_the_size_is_validated_survives_and_is_near_one_that_is_known_to(emulated_gpu, tmp_path, name, surviving):
    if name == "stateful_loader":
        pytest.importorskip("torchdata")
    script = str(Path(__file__).with_name("survival") / f"{name}.py")
    result = emulated_gpu.run(MEMORY_MIB, size, script)
    assert result.validated and result.batch_size >= 0.7 * surviving and len(result.trials) <= 8
    for _ in range(2 if name == "auto_resume" else 1):
        assert emulated_gpu.survives(MEMORY_MIB, run_in, tmp_path, script, result.batch_size)

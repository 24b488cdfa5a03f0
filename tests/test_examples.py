import os
import re
import subprocess
import sys

import pytest

from tests.support.gpu import ROOT

EXAMPLES = [
    ("plain_loop.py", "torch"),
    ("lightning_tuner.py", "lightning"),
    ("huggingface_trainer.py", "transformers"),
    ("sweep/wandb_agent.py", "wandb"),
    ("sweep/optuna_objective.py 1", "optuna"),
    ("sweep/hydra_app.py --multirun batch_size=64 embedding_size=32", "hydra"),
]


@pytest.mark.parametrize(("command", "package"), EXAMPLES, ids=[package for _, package in EXAMPLES])
def test_the_example_trains(tmp_path, command, package):
    pytest.importorskip(package)
    script, *arguments = command.split()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert 0 < float(re.findall(r"^loss (\S+)$", run.stdout, re.MULTILINE)[-1]) < 10

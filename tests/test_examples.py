import os
import re
import runpy
import sys
from functools import partial

import pytest

from batchfit.runners.isolated_call import run_guarded
from batchfit.runners.process.template import current
from tests.support.gpu import ROOT

EXAMPLES = [
    ("plain_loop.py", "torch"),
    ("lightning_tuner.py", "lightning"),
    ("huggingface_trainer.py", "transformers"),
    ("sweep/wandb_agent.py", "wandb"),
    ("sweep/optuna_objective.py 1", "optuna"),
    ("sweep/hydra_app.py --multirun batch_size=64 embedding_size=32", "hydra"),
]


def run_as_main(script, arguments, folder):
    os.chdir(folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.argv[:], sys.path[:0] = [str(script), *arguments], [str(script.parent)]
    with open("output", "w+") as output:
        os.dup2(output.fileno(), 1)
        runpy.run_path(str(script), run_name="__main__")
        sys.stdout.flush()
        output.seek(0)
        return output.read()


@pytest.mark.parametrize(("command", "package"), EXAMPLES, ids=[package for _, package in EXAMPLES])
def test_the_example_trains(tmp_path, command, package):
    pytest.importorskip(package)
    script, *arguments = command.split()
    # A fork of the tests' template, which spares each example two imports of torch.
    output = run_guarded(
        partial(run_as_main, ROOT / "examples" / script, arguments, tmp_path), [tmp_path], current.get()
    )
    assert 0 < float(re.findall(r"^loss (\S+)$", output, re.MULTILINE)[-1]) < 10

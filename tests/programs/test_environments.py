"""batchfit is installed in one environment, a launcher in another, and the program in a third."""

import ast
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from batchfit.protection.spec import BOOT, LAUNCHING_VARIABLE

BOOT_FILE = Path(BOOT, "sitecustomize.py")


def environment_with(folder, *names):
    """Links to those distributions, and to what they require."""
    venv.create(folder, symlinks=True)
    packages, pending = Path(sysconfig.get_path("purelib", vars={"base": folder})), list(names)
    while pending:
        found = importlib.metadata.distribution(pending.pop())
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__", *os.listdir(packages)}:
            (packages / top).symlink_to(found.locate_file(top))
        required = map(Requirement, found.requires or ())
        pending += [one.name for one in required if not one.marker or one.marker.evaluate({"extra": ""})]
    return str(folder / "bin/python")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is lent psutil")
def test_the_program_needs_only_torch_and_its_launcher_nothing(script, tmp_path_factory):
    launcher = environment_with(tmp_path_factory.mktemp("launcher"))
    python = environment_with(tmp_path_factory.mktemp("program"), "torch")
    program = script("""
        import importlib.util
        note(*(name for name in ("numpy", "psutil", "cloudpickle", "rich", "yaml") if importlib.util.find_spec(name)))
        data = [torch.ones(30 if n == 77 else 1 + n % 3, 4) for n in range(200)]
        for x in DataLoader(data, size, True, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)):
            train(x)
            note(*x.shape[:2])
    """)
    launch = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    result = program.size([launcher, "-c", launch, python, *program.command[1:]])
    assert (result.batch_size, result.validated) == (16, True)
    assert program.notes(16)[0] == [] and [16, 30] in program.notes(16)


@pytest.mark.parametrize(
    ("is_launching", "code", "status"), [(True, "exit(3)", 3), (True, "import torch", 70), (False, "exit(3)", 70)]
)
def test_an_old_python_may_launch_the_program_and_no_more(is_launching, code, status):
    ast.parse(BOOT_FILE.read_text(), feature_version=(3, 4))
    booting = f"sys.path.insert(0, {BOOT!r}); sys.modules.pop('sitecustomize', None); import sitecustomize"
    as_old = f"import sys; sys.version_info = 3, 8; {booting}; {code}"
    variables = {LAUNCHING_VARIABLE: "1"} if is_launching else {}
    done = subprocess.run([sys.executable, "-c", as_old], env=variables, capture_output=True, text=True)
    assert (done.returncode, "needs Python 3.10 or later" in done.stderr) == (status, status == 70)


def test_without_lightning_the_tuner_names_the_extra(tmp_path):
    code = f"import sys; sys.path.append({str(BOOT_FILE.parents[3])!r}); import batchfit.lightning"
    done = subprocess.run([environment_with(tmp_path), "-c", code], capture_output=True, text=True)
    assert 'Lightning 2.4 or later; it is not installed). In batchfit\'s folder, run: pip install ".[lightning]"' in (
        done.stderr
    )

"""What the benchmark's commands share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUT = ROOT / "build/benchmark"
EMULATOR = ROOT / "tests/emulated_gpu/run"


def move_to_emulated_gpu(memory_mib, *flags):
    """Runs this command again there and exits, unless this is that run."""
    if "EMULATED_GPU_BYTES" not in os.environ:
        command = [EMULATOR, "--memory", str(memory_mib), *flags, "--", sys.executable, "-m", "benchmarks"]
        sys.exit(subprocess.call([*command, *sys.argv[1:]], env={**os.environ, "TORCH_CPP_LOG_LEVEL": "ERROR"}))


def record(row, path):
    print(json.dumps(row), flush=True)
    with open(path, "a") as file:
        print(json.dumps(row), file=file)

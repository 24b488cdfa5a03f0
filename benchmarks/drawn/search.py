"""Size a drawn script with batchfit's default options."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time

import batchfit
from benchmarks.drawn.forks import in_fork
from tests.support.program_template import forking_programs, program_template

_LIMIT_SECONDS = 900


def start_template(libraries):
    """Here, so that all searches share it. It imports what a fork asks for; this one has no program, and just ends."""
    with open(os.devnull, "r+") as nowhere:
        program_template().fork([nowhere.fileno()] * 3, libraries).wait()


def search(script, path, cold_starts):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, os.path.join(folder, "train.py"))
        answer = in_fork(script.memory_mib, folder, _search, cold_starts)
    return answer | {"seconds": round(time.monotonic() - started, 1)}


def _search(cold_starts):
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_LIMIT_SECONDS)
    command = [sys.executable, "train.py", "--batch-size", "{batch_size}"]
    try:
        with contextlib.nullcontext() if cold_starts else forking_programs():
            result = batchfit.size_program(command, progress=False)
    except (Exception, SystemExit) as error:
        text = f"{type(error).__name__}: {error}"
        return {"size": None, "validated": False, "trials": None, "warnings": [], "error": text}
    finally:
        signal.alarm(0)
    answer = {"size": result.batch_size, "validated": result.validated, "trials": len(result.trials)}
    return answer | {"warnings": list(result.warnings), "error": None}


def _give_up(*_):
    # Not TimeoutError, which as an OSError is often suppressed.
    raise SystemExit(f"The search took over {_LIMIT_SECONDS} seconds.")

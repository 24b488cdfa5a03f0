"""Share seeds among jobs that run at once."""

import contextlib
import json
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.command import EMULATOR, ROOT


def rows(seeds, folder, job_count, cold_starts):
    """In the order in which they are finished."""
    folder.mkdir(exist_ok=True)
    command = [EMULATOR, "--", sys.executable, "-m", "benchmarks.drawn.job", folder.resolve()]
    if cold_starts:
        command.append("--cold-starts")
    # Searches run in other folders, and must find this checkout from there.
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, "TORCH_CPP_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
    idle = queue.Queue()
    with contextlib.ExitStack() as exits:
        for _ in range(job_count):
            job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
            idle.put(exits.enter_context(job))
        pool = ThreadPoolExecutor(job_count)
        exits.callback(pool.shutdown, cancel_futures=True)
        for finished in as_completed([pool.submit(_ask, idle, seed) for seed in seeds]):
            yield finished.result()


def _ask(idle, seed):
    job = idle.get()
    try:
        print(seed, file=job.stdin, flush=True)
        line = job.stdout.readline()
    finally:
        idle.put(job)
    if not line:
        raise RuntimeError(f"The job for seed {seed} ended. Its error is above.")
    return json.loads(line)

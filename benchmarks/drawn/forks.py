"""Call a function in a fork of this process, which has the imports and has never touched the device."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def in_fork(memory_mib, folder, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _enter, (memory_mib, folder)) as pool:
        return pool.submit(function, *arguments).result()


def _enter(memory_mib, folder):
    os.environ["EMULATED_GPU_BYTES"] = str(memory_mib << 20)
    os.chdir(folder)

"""New processes, quickly: forks of a server that has imported the libraries and never touched a device."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
import traceback
import warnings

import torch

from benchmarks.workload import MIB


class Processes:
    def __init__(self, *preload):
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch._dynamo", "benchmarks.runs", *preload])

    def call(self, function, *arguments):
        """``("ok", value)`` or ``("error", text)``."""
        with self._started(function, arguments) as connection:
            try:
                return connection.recv()
            except EOFError:
                return "error", "The process died."

    @contextlib.contextmanager
    def device_left_with(self, workload):
        """Another process holds all of the GPU but the workload's memory."""
        if workload.device == "cpu":
            yield
            return
        with self._started(_hold_all_but, (workload.memory_mib * MIB,)) as connection:
            status, detail = connection.recv()
            if status != "ok":
                raise RuntimeError(detail)
            yield

    @contextlib.contextmanager
    def _started(self, function, arguments):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, function, arguments))
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            ours.close()
            process.join()


def _serve(connection, function, arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # Lightning's Tuner writes a checkpoint
        try:
            answer = "ok", function(*arguments)
        except Exception:
            answer = "error", traceback.format_exc()
    connection.send(answer)
    with contextlib.suppress(EOFError):
        connection.recv()
    os._exit(0)


_held = []


def _hold_all_but(free_bytes):
    surplus = torch.cuda.mem_get_info()[0] - free_bytes
    if surplus < 0:
        raise RuntimeError(f"This workload needs {free_bytes // MIB} MiB free, and the GPU has less.")
    _held.append(torch.empty(surplus, dtype=torch.uint8, device="cuda"))

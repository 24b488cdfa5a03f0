"""New processes, quickly: forks of a server that has imported the libraries and never touched a device."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings

import psutil
import torch

from benchmarks.workload import MIB


class Processes:
    def __init__(self, *preload):
        self.deadline = None  # by time.monotonic
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch._dynamo", "benchmarks.runs", *preload])

    def call(self, function, *arguments):
        """``("ok", value)`` or ``("error", text)``. Raises ``TimeoutError`` at the deadline."""
        with self._started(function, arguments) as connection:
            if not connection.poll(self.deadline and max(0, self.deadline - time.monotonic())):
                raise TimeoutError
            try:
                return connection.recv()
            except EOFError:
                return "error", "The process died."

    def value(self, function, *arguments):
        """As ``call``, but an error is raised."""
        return _value_of(*self.call(function, *arguments))

    @contextlib.contextmanager
    def stepping(self, generator, *arguments):
        """A function that returns the next value of a generator, which waits in its own process meanwhile."""
        with self._started(_begin, (generator, *arguments)) as connection:

            def advance():
                connection.send(_advance)
                return _value_of(*connection.recv())

            _value_of(*connection.recv())
            yield advance

    @contextlib.contextmanager
    def device_left_with(self, workload):
        """Another process holds all of the GPU but the workload's memory."""
        if workload.device == "cpu" or workload.memory_mib is None:
            yield
            return
        with self._started(_hold_all_but, (workload.memory_mib * MIB,)) as connection:
            _value_of(*connection.recv())
            yield

    @contextlib.contextmanager
    def _started(self, function, arguments):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, function, arguments))
        process.start()
        theirs.close()
        try:
            yield ours
        except TimeoutError:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            raise
        finally:
            ours.close()
            process.join()


def _value_of(status, value):
    if status != "ok":
        raise RuntimeError(value)
    return value


def _serve(connection, function, arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # Lightning's Tuner writes a checkpoint
        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                try:
                    answer = "ok", function(*arguments)
                except Exception:
                    answer = "error", traceback.format_exc()
                connection.send(answer)
                function, arguments = connection.recv(), ()
    os._exit(0)


_held = []


def _begin(generator, *arguments):
    _held.append(generator(*arguments))


def _advance():
    return next(_held[-1])


def _hold_all_but(free_bytes):
    surplus = torch.cuda.mem_get_info()[0] - free_bytes
    if surplus < 0:
        raise RuntimeError(f"This workload needs {free_bytes // MIB} MiB free, and the GPU has less.")
    _held.append(torch.empty(surplus, dtype=torch.uint8, device="cuda"))

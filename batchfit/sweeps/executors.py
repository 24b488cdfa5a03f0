"""Where checks run: side by side on this machine's GPUs, or on a Ray cluster. Each gets a new process."""

import contextlib
import io
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from batchfit.core.errors import CannotSendError
from batchfit.core.extras import require
from batchfit.runners.isolated_call import ProcessDiedError, run_guarded
from batchfit.runners.pickling.code import CodePickler, ModuleFiles, adopt_callers_code
from batchfit.runners.process.template import shared_template

Value = TypeVar("Value")


class Executor(Protocol):
    width: int

    def call(self, function: Callable[..., Value], *arguments: object) -> Value:
        """``function(*arguments, device)``. Up to ``width`` threads may call at once."""

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, devices: list[str | None], allowed: list[str]) -> None:
        self.width = len(devices)
        self._allowed = allowed
        self._cancelled = threading.Event()
        self._idle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        for device in devices:
            self._idle.put(device)
        self._exits = contextlib.ExitStack()
        self._template = self._exits.enter_context(shared_template())

    def call(self, function: Callable[..., Value], *arguments: object) -> Value:
        device = self._idle.get()
        try:
            return run_guarded(partial(function, *arguments, device), self._allowed, self._template, self._cancelled)
        finally:
            self._idle.put(device)

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        self._exits.close()


class RayExecutor:
    def __init__(self, address: str | None, allowed: list[str]) -> None:
        self._allowed = allowed
        self._ray = ray = require("ray", "ray")
        self._owns_session = not ray.is_initialized()
        if self._owns_session:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(address, include_dashboard=False, log_to_driver=False)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        self.width = gpus or sum(node["Alive"] for node in ray.nodes())
        # On CPUs, a check takes a whole node, since it measures that node's memory.
        cpus = min(node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"])
        self._task = ray.remote(num_gpus=1 if gpus else 0, num_cpus=1 if gpus else cpus)(_call_on_node)
        self._cancelled = threading.Event()

    def call(self, function: Callable[..., Value], *arguments: object) -> Value:
        stream = io.BytesIO()
        pickler = CodePickler(stream)
        try:
            pickler.dump((function, arguments))
        except Exception as error:
            raise CannotSendError(f"The factory cannot be sent to the cluster ({error}).") from None
        task = self._task.remote(
            list(map(os.path.abspath, sys.path)), self._allowed, pickler.module_files, stream.getvalue()
        )
        while not self._ray.wait([task], timeout=0.2)[0]:
            if self._cancelled.is_set():
                self._ray.cancel(task, force=True)
                raise KeyboardInterrupt
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.WorkerCrashedError as error:
            raise ProcessDiedError(f"Ray's worker crashed: {error}") from None

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        if self._owns_session:
            self._ray.shutdown()


def _call_on_node(paths: list[str], allowed: list[str], module_files: ModuleFiles, pickled: bytes) -> object:
    sys.path += [path for path in paths if path not in sys.path]
    return run_guarded(partial(_unpack_and_call, module_files, pickled), allowed)


def _unpack_and_call(module_files: ModuleFiles, pickled: bytes) -> object:
    adopt_callers_code(module_files)
    function, arguments = pickle.loads(pickled)
    return function(*arguments, None)  # Ray shows the task only its own GPU
